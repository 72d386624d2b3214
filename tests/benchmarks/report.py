"""The figures of a run, as the Markdown tables of docs/performance.md."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

EVERYDAY, OTHER, LOAD = "Everyday work", "Work", "The load generator's CPU (% of a core)"


@dataclass(frozen=True)
class Figure:
    """A row. Its target bounds the ratio to RabbitMQ, or with `absolute` our own value."""

    label: str
    table: str = OTHER
    at_least: float | None = None
    at_most: float | None = None
    absolute: bool = False

    def verdict(self, ours, ratio):
        if self.at_least is None and self.at_most is None:
            return ""
        value = ours if self.absolute else ratio
        if self.at_least is None:
            target, missed = f"{self.at_most:g} or less", (value or 0) > self.at_most
        else:
            target = f"{self.at_least:g} or more"
            missed = value is not None and value < self.at_least
        return ("" if self.absolute else "Ratio of ") + target + ": **missed**" * missed


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.{2 if value >= 0.1 else 3}f}"


def _cell(samples):
    if not samples:
        return ""
    spread = f" ({_number(min(samples))} to {_number(max(samples))})" * (len(samples) > 1)
    return _number(statistics.median(samples)) + spread


def _line(cells):
    return f"| {' | '.join(cells)} |"


class Report:
    def __init__(self):
        self._samples = defaultdict(lambda: {"mini-broker": [], "RabbitMQ": []})

    def add(self, side, figures):
        """A figure with no target may be named by its label alone. Returns the rows so far."""
        rows = []
        for name, value in figures.items():
            figure = Figure(name) if isinstance(name, str) else name
            self._samples[figure][side].append(value)
            rows.append(_line(self._cells(figure)))
        return rows

    def _cells(self, figure):
        sides = self._samples[figure].values()
        ours, theirs = (statistics.median(each) if each else None for each in sides)
        ratio = ours / theirs if ours is not None and theirs else None
        shown = "" if ratio is None else f"{ratio:.2f}"
        return [figure.label, *map(_cell, sides), shown, figure.verdict(ours, ratio)]

    def tables(self):
        """Columns that no row fills are left out."""
        tables = []
        for table in EVERYDAY, OTHER, LOAD:
            if rows := [self._cells(each) for each in self._samples if each.table == table]:
                head = [table, "mini-broker", "RabbitMQ", "Ratio", "Our target"]
                kept = [at for at in range(3 if table == LOAD else 5) if any(r[at] for r in rows)]
                lines = [head, ["---"] * len(head), *rows]
                tables.append("\n".join(_line(line[at] for at in kept) for line in lines))
        return "\n\n".join(tables)
