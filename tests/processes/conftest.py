"""Fixtures that start real nodes. Another directory gets them by importing them in its conftest."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.processes.harness import Cluster


@contextmanager
def _running(directory, nodes, **settings):
    with Cluster(directory, **settings) as started:
        for _ in range(nodes):
            started.add()
        started.found()
        yield started


@pytest.fixture
def start_cluster(tmp_path_factory):
    """`start_cluster(nodes=3, **settings)` returns a ready cluster that ends with the test.

    HTTP is off unless `http=True`.
    With `nodes=0`, shape it first: `cluster.add(node_type="ram")`, then `cluster.found()`.
    """
    with ExitStack() as stack:

        def start(nodes=3, **settings):
            directory = tmp_path_factory.mktemp("cluster")
            return stack.enter_context(_running(directory, nodes, **settings))

        yield start


@pytest.fixture
def cluster(start_cluster):
    """Three nodes for this test alone."""
    return start_cluster()


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """Three nodes for tests that stop none of them and use names of their own."""
    with _running(tmp_path_factory.mktemp("shared"), 3, http=True) as started:
        yield started


@pytest.fixture(scope="session", autouse=True)
def bytecode_cache():
    """Where bytecode is not written, each of some hundred processes would compile the package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield
