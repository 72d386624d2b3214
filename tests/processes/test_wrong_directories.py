"""Real nodes that are started on an empty, an older or a copied directory."""

import shutil

from tests.processes.harness import wait_until
from tests.processes.load import assert_holds, publish


def refusal_of(node):
    node.start()
    assert node.wait_exit() == 1
    return node.log().splitlines()[-1]


def test_no_wrong_directory_serves_or_costs_a_message(cluster, tmp_path):
    first, _, third = cluster.nodes
    real = third.data_dir
    for kind in "classic", "quorum":
        cluster.call("queue.declare", name=kind, type=kind, node=third.name)
        publish(first.url, kind, range(5))
    third.stop()
    older = shutil.copytree(real, tmp_path / "older")

    third.settings["data_dir"] = tmp_path / "unmounted"
    third.start()
    wait_until(lambda: "queue 'classic'" in third.log())
    assert "`broker node remove node3 --force`" in third.log()
    third.stop()

    third.settings["data_dir"] = real
    copied = shutil.copytree(real, tmp_path / "copied")
    cluster.restart(third)
    clone = cluster.add(name=third.name, data_dir=copied, peers=third.settings["peers"])
    assert f"is a copy: node 'node3' is running at {third.address}" in refusal_of(clone)
    for kind in "classic", "quorum":
        publish(third.url, kind, range(5, 10))

    third.stop()
    third.settings["data_dir"] = older
    assert "out of date" in refusal_of(third)

    third.settings["data_dir"] = real
    cluster.restart(third)
    cluster.output("node", "remove", third.name, url=first.url)
    for kind in "classic", "quorum":
        assert_holds(cluster, kind, range(10))
