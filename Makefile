PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The commit of the release that `make upgrade` starts from.
RELEASE ?= d146d4a

.PHONY: demo test lint lowest deployment soak chaos overload fuzz bench migration upgrade

$(BIN)/broker: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	@touch $@

demo: $(BIN)/broker
	$(BIN)/broker demo

# Four workers keep two cores busy, since the tests of real processes often wait.
test: $(BIN)/broker
	$(BIN)/pytest -q -n 4 --dist loadfile

lint: $(BIN)/broker
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that reach each dependency, on the lowest version of it that pyproject.toml allows.
lowest: $(BIN)/broker
	rm -rf build/lowest
	pins=$$($(BIN)/python -m tests.lowest) && \
		$(BIN)/pip install --quiet --target build/lowest $$pins
	PYTHONPATH=$(CURDIR)/build/lowest $(BIN)/pytest -q -n 3 --dist loadfile \
		tests/unit/catalog tests/unit/protocol \
		$(patsubst %,tests/processes/test_%.py,commands pipes http_api http_access monitoring)

# The files in deploy/, against real nodes. It needs haproxy and prometheus.
deployment: $(BIN)/broker
	$(BIN)/pytest -q deploy

soak: $(BIN)/broker
	$(BIN)/python -m tests.simulator.soak --seeds $(or $(SEEDS),1000) $(if $(JOBS),--jobs $(JOBS))

bench: $(BIN)/broker
	$(BIN)/python -m tests.benchmarks $(WORK)

# The tests of moving, with real RabbitMQ clusters as the other broker. It needs micromamba.
migration: $(BIN)/broker
	RABBITMQ="3.13.7 4.2.5" $(BIN)/pytest -q --timeout 600 tests/interop/test_moving.py

upgrade: $(BIN)/broker
	rm -rf build/release
	$(PYTHON) -m venv build/release
	git archive --output build/release/source.tar.gz $(RELEASE)
	build/release/bin/pip install --quiet build/release/source.tar.gz
	$(BIN)/pytest -q tests/upgrade/from_release.py

chaos: $(BIN)/broker
	$(BIN)/python -m tests.chaos --minutes $(or $(MINUTES),20)

overload: $(BIN)/broker
	$(BIN)/python -m tests.chaos.overload

fuzz: $(BIN)/broker
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	for target in $(or $(TARGET),$$($(BIN)/python -m tests.fuzz.targets)); do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(or $(SECONDS_EACH),60) || exit 1; \
	done
