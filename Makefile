PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint soak chaos overload fuzz bench

$(BIN)/broker: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	@touch $@

demo: $(BIN)/broker
	$(BIN)/broker demo

test: $(BIN)/broker
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(BIN)/broker
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(BIN)/broker
	$(BIN)/python -m tests.simulator.soak --seeds $(or $(SEEDS),1000) $(if $(JOBS),--jobs $(JOBS))

bench: $(BIN)/broker
	$(BIN)/python -m tests.benchmarks $(WORK)

chaos: $(BIN)/broker
	$(BIN)/python -m tests.chaos --minutes $(or $(MINUTES),20)

overload: $(BIN)/broker
	$(BIN)/python -m tests.chaos.overload

fuzz: $(BIN)/broker
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	for target in $(or $(TARGET),$$($(BIN)/python -m tests.fuzz.targets)); do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(or $(SECONDS_EACH),60) || exit 1; \
	done
