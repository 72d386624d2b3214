"""Partial edits, previews of policies, and the order of queues, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes.api import EVERYTHING, Api
from tests.processes.harness import wait_until


@pytest.fixture
def api(shared_cluster):
    api = Api(shared_cluster.nodes[0])
    api.do("PUT", "vhosts/edits", {})
    yield api
    api.do("DELETE", "vhosts/edits")


def test_edits_through_several_nodes_at_once_all_hold(api, shared_cluster):
    api.do("PUT", "policies/edits/p", {"pattern": "^a", "definition": {"overflow": "drop-head"}})
    keys = "max-length", "max-length-bytes", "message-ttl", "expires", "dedup-window"

    def edit(at):
        other = Api(shared_cluster.nodes[at % 3])
        other.do("PATCH", "policies/edits/p", {"definition": {keys[at]: 9, "overflow": None}})

    with ThreadPoolExecutor(len(keys)) as pool:
        list(pool.map(edit, range(len(keys))))
    policy = api.get("policies/edits/p")
    assert (policy["pattern"], policy["definition"]) == ("^a", dict.fromkeys(keys, 9))


def test_an_edit_creates_nothing_and_checks_what_it_is_given(api):
    for route, body in {
        "users/nobody": {"password": "secret"},
        "vhosts/nowhere": {"default_queue_type": "quorum"},
        "policies/edits/none": {"pattern": "", "definition": {"max-length": 1}},
        "operator-policies/edits/none": {"priority": 1},
        "permissions/edits/nobody": EVERYTHING,
        "topic-permissions/edits/guest/amq.topic": {"write": ".*"},
    }.items():
        assert (api.status("PATCH", route, body), api.status("GET", route)) == (404, 404), route
    for body in {"tags": "monitoring"}, {"add_tags": "monitoring"}, {"password": 5}:
        assert api.status("PATCH", "users/guest", body) == 400
    assert api.status("PATCH", "users/guest", {"remove_tags": ["x"] * 100_000}) == 400
    assert api.status("PATCH", "permissions/edits/guest", {"read": "("}) == 400
    maker = api.add_user("edits-maker", "policymaker", "edits")
    assert maker.status("PATCH", "users/edits-maker", {"add_tags": ["administrator"]}) == 401
    assert maker.status("PATCH", "permissions/edits/edits-maker", {"read": ""}) == 401
    assert maker.status("POST", "operator-policies/edits/p/preview", {"pattern": ""}) == 401
    api.do("DELETE", "users/edits-maker")


def test_a_preview_tells_what_the_change_then_does(api):
    for name in "a1", "a2", "b":
        api.do("PUT", f"queues/edits/{name}", {})
        for _ in range(3):
            api.publish("edits", name, "m")
    roomy = {"pattern": "^(a1|b)$", "priority": 5, "definition": {"max-length": 9}}
    api.do("PUT", "policies/edits/roomy", roomy)
    tight = {"pattern": "^a[12]", "definition": {"max-length": 1}}

    def preview(route, body=None):
        shown = api.do("POST", f"policies/edits/{route}", body)
        return shown["queues"], shown["messages_removed"], shown["displaced"], shown["outranked_by"]

    def wait_for_depths(*wanted):
        wait_until(lambda: tuple(it["messages"] for it in api.get("queues/edits")) == wanted)

    assert preview("tight/preview", tight) == (1, 2, {}, {"roomy": 1})
    assert preview("tight/preview", tight | {"priority": 6}) == (2, 4, {"roomy": 1}, {})
    refusing = {"definition": {"max-length": 1, "overflow": "reject-publish"}}
    assert preview("tight/preview", tight | refusing)[1] == 0
    api.do("PUT", "policies/edits/tight", tight)
    wait_for_depths(3, 1, 3)
    # Deleting one policy lets another reach the queue.
    assert preview("roomy/preview?delete=true") == (0, 2, {}, {})
    api.do("DELETE", "policies/edits/roomy")
    wait_for_depths(1, 1, 3)
    aging = api.do("POST", "policies/edits/tight/preview", {"definition": {"message-ttl": 0}})
    assert aging["messages_at_risk"] == 2


def test_sorting_groups_mirrored_and_degraded_queues(api):
    short = {"ha-mode": "nodes", "ha-params": ["node1", "absent"]}
    api.do("PUT", "policies/edits/short", {"pattern": "^b$", "definition": short})
    for name, kind in zip(
        "abcde", ("classic", "classic", "quorum", "classic", "mirrored"), strict=True
    ):
        api.do("PUT", f"queues/edits/{name}", {"type": kind})

    def order(field):
        return "".join(queue["name"] for queue in api.get(f"queues/edits?sort={field}"))

    assert order("type") == "adbec"
    wait_until(lambda: order("state") == "bacde")
