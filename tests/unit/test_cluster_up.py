"""How many nodes `broker cluster up` starts."""

import click
import pytest

from broker_cli.cluster import _how_many


def test_a_node_that_cannot_be_looked_up_is_not_left_out(tmp_path):
    (tmp_path / "node1").mkdir()
    (tmp_path / "node1" / "node").touch()
    assert _how_many(None, tmp_path) == 1
    (tmp_path / "node2").symlink_to("node2")
    with pytest.raises(click.ClickException, match=r"cannot read .*node2"):
        _how_many(None, tmp_path)
