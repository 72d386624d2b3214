"""The manual's Python examples run as they are printed, but for the ports.

Those that start with a file's name are left to test_getting_started.py.
"""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(?!# \w+\.py)(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_a_page_s_examples_run_in_order(page, start_cluster):
    (node,) = start_cluster(nodes=1).nodes
    source = "\n".join(EXAMPLE.findall(page.read_text()))
    source = re.sub(r":767\d\b", f":{node.port}", source).replace(":5672", f":{node.amqp_port}")
    assert "connect()" not in source, "it would reach whatever has the default port"
    code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, {"__name__": "__main__"})):
        asyncio.run(result)
    assert node.call("queue.list")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings
            ]
