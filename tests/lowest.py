"""Prints each dependency pinned to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path


def pins():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"]:
        bound = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
        assert bound, f"{requirement} names no lowest version"
        yield "==".join(bound.groups())


if __name__ == "__main__":
    print(*pins())
