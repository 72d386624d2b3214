"""Whatever a native client can call is a promise, so it is exactly what the docs list."""

import re
from pathlib import Path

import pytest

from broker.admin.registry import _OPERATIONS
from broker.client import PreconditionFailed
from tests.simulator.cluster import story

CLIENT_DOCS = Path(__file__).parents[3] / "docs" / "client.md"


def documented():
    """Each operation's required and optional arguments."""
    table = CLIENT_DOCS.read_text().partition("## Operations")[2]
    return {
        prefix + verb: (set(re.findall(r"\w+", required)), set(re.findall(r"\w+", optional)))
        for prefix, row in re.findall(r"^\| (?:`(\w+\.)` )?\|(.*)", table, re.MULTILINE)
        for verb, required, optional in re.findall(r"`(\w+)\(([^;)]*);?([^)]*)\)`", row)
    }


def test_the_docs_list_every_public_operation_with_its_arguments():
    public = {}
    for name, (_, parameters, http_only) in _OPERATIONS.items():
        if not http_only:
            required = {key for key, each in parameters.items() if each.default is each.empty}
            public[name] = required, parameters.keys() - required
    assert documented() == public


@story(nodes=1)
async def test_a_native_client_cannot_call_an_operation_that_the_docs_leave_out(cluster):
    unlisted = sorted(_OPERATIONS.keys() - documented().keys())
    assert "user.put" in unlisted
    for name in unlisted:
        with pytest.raises(PreconditionFailed, match=f"unknown operation '{name}'"):
            await cluster.call(name)
