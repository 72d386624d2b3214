"""Reading and writing definitions, against a catalog alone."""

import json

import pytest

from broker.catalog import commands
from broker.catalog.catalog import Catalog
from broker.catalog.node_names import NodeNames
from broker.catalog.passwords import verify_password
from broker.catalog.rabbitmq_export import export_cluster
from broker.catalog.rabbitmq_import import DefinitionsReader
from broker.protocol.documents import read_json
from broker.protocol.errors import PreconditionFailed
from broker.records import flatten
from tests.unit.catalog.driver import through_msgpack
from tests.unit.catalog.exports import PASSWORD, rabbitmq_export
from tests.unit.catalog.scenarios import imported


@pytest.fixture
def catalog():
    made = Catalog()
    made.apply(1, flatten(commands.initialise("admin", "scrypt$2$1$1$c2FsdA==$a2V5")))
    return made


def merge(catalog, document, index=100):
    reader = DefinitionsReader(catalog, None)
    list(reader.read(document))
    catalog.apply(index, through_msgpack(commands.merge(reader.bundle)))
    return reader.warnings


def test_an_import_makes_everything_and_a_repeat_changes_nothing(catalog):
    merge(catalog, rabbitmq_export())
    assert verify_password(PASSWORD, catalog.users["clerk"].password_hash)
    assert {q.id: q.type for q in catalog.queues.values()} == {98: "quorum", 99: "classic"}
    assert sorted(catalog.route("shop", "sales", ["sale.eu"], b"")) == [98, 99]
    before = catalog.dump()
    merge(catalog, rabbitmq_export(), index=200)
    assert catalog.dump() == before


@pytest.mark.parametrize(
    ("section", "change", "reason"),
    [
        ("users", {"password_hash": "plain text"}, r"users\[0\].*not base64"),
        ("users", {"hashing_algorithm": "rabbit_password_hashing_md5"}, "fits"),
        ("users", {"password_hash": "", "broker_password_hash": "scrypt$2$1$9999$a$b"}, "can read"),
        ("users", {"name": "admin", "tags": []}, "user 'clerk'"),
        ("permissions", {"read": "("}, "invalid pattern"),
        ("policies", {"definition": {"max-length": "9"}}, "expected an integer"),
        ("queues", {"vhost": "absent"}, "vhost 'absent'"),
        ("queues", {"durable": "yes"}, r"queues\[1\]: 'durable' must be true or false"),
        ("queues", {"name": "zamówienia"}, "same name"),
        ("queues", {"arguments": {"x-queue-type": []}}, "x-queue-type"),
        ("exchanges", {"type": "topik"}, "unknown exchange type"),
        ("bindings", {"source": "absent"}, "exchange 'absent'"),
        ("bindings", {"source": "amq.match", "arguments": {"x-match": "most"}}, "x-match"),
    ],
)
def test_one_invalid_entry_stops_it_all(catalog, section, change, reason):
    document, before = rabbitmq_export(), catalog.dump()
    document[section][-1] |= change
    with pytest.raises(PreconditionFailed, match=reason):
        merge(catalog, document)
    assert catalog.dump() == before


def test_it_cannot_lock_every_administrator_out(catalog):
    with pytest.raises(PreconditionFailed, match="no administrator"):
        merge(catalog, {"users": [{"name": "admin", "password_hash": "", "tags": "administrator"}]})


def test_what_is_unsupported_or_already_different_is_reported(catalog):
    merge(catalog, rabbitmq_export())
    document = rabbitmq_export()
    document["queues"][0]["arguments"] = {"x-queue-type": "stream"}
    document["queues"][1]["arguments"] = {"x-max-length": 1}
    document["exchanges"][0] |= {"type": "x-random"}
    document["policies"][0]["definition"]["federation-upstream"] = "far"
    document["parameters"] = [{"vhost": "shop", "component": "shovel", "name": "move"}]
    warnings = merge(catalog, document, index=200)
    expected = ["shovel", "federation", "x-random", "streams", "kept what"]
    assert all(text in warning for text, warning in zip(expected, warnings, strict=True))


def test_what_rabbitmq_would_refuse_travels_in_fields_that_it_ignores(catalog):
    root = {"vhost": "/", "pattern": ""}
    mixed = {"ha-mode": "all", "max-length": 1}
    policies = [
        root | {"name": "ha", "definition": {"ha-mode": "all"}},
        root | {"name": "mixed", "definition": mixed},
    ]
    merge(catalog, {"policies": policies, "queues": [root | {"name": "q", "type": "mirrored"}]})
    exported = export_cluster(catalog)
    assert not any("ha-mode" in policy["definition"] for policy in exported["policies"])
    assert exported["queues"][0]["arguments"] == {"x-queue-type": "classic"}
    assert exported["users"][0]["password_hash"] == ""

    other = Catalog()
    merge(other, json.loads(json.dumps(exported)))
    assert export_cluster(other) == exported
    assert other.vhosts["/"].policies == catalog.vhosts["/"].policies
    assert (other.find_queue("/", "q").type, other.users["admin"].password_hash) == (
        "mirrored",
        catalog.users["admin"].password_hash,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    text = json.dumps(rabbitmq_export(), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert read_json(text.encode(encoding)) == rabbitmq_export()


def test_a_legacy_encoding_is_named_as_the_cause():
    with pytest.raises(PreconditionFailed, match="line 2 is not UTF-8"):
        read_json('{\n"name": "é"}'.encode("cp1252"))


def with_policies(*rules, **header):
    """Each rule has the next priority."""
    root = {"vhost": "/", "pattern": "", "apply-to": "queues"}
    return header | {
        "policies": [
            root | {"name": f"p{priority}", "priority": priority, "definition": definition}
            for priority, definition in enumerate(rules)
        ],
        "queues": [{"vhost": "/", "name": type, "type": type} for type in ("classic", "quorum")],
    }


def test_a_policy_with_a_key_unfit_for_a_type_passes_over_it(catalog):
    merge(catalog, with_policies({"ha-mode": "all"}, {"delivery-limit": 3}))
    assert (catalog.mirroring(98).mode, catalog.settings(98).delivery_limit) == ("all", None)
    assert (catalog.mirroring(99), catalog.settings(99).delivery_limit) == (None, 3)


def test_a_policy_of_skipped_keys_still_keeps_lower_ones_away(catalog):
    merge(catalog, with_policies({"max-length": 1}, {"federation-upstream-set": "all"}))
    assert [catalog.settings(queue_id).length_max for queue_id in (98, 99)] == [None, None]


@pytest.mark.parametrize(
    "document",
    [
        with_policies({"delivery-limit": 3}, broker_policies=[]),
        with_policies({"delivery-limit": 3, "retry-backoff": [1]}),
    ],
)
def test_a_policy_that_was_written_for_this_broker_keeps_its_meaning(catalog, document):
    merge(catalog, document)
    assert catalog.settings(98).delivery_limit == 3


def test_a_tie_goes_to_the_first_in_the_file_even_after_an_edit(driver):
    document = with_policies({"max-length": 1}, {"max-length": 2})
    document["policies"][0] |= {"name": "z", "priority": 1}
    [warning] = merge(driver.catalog, document)
    assert "'z' and 'p1' tie" in warning
    driver.policy({"max-length": 3}, "p1", priority=1)
    assert driver.catalog.settings(98).length_max == 1


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        (["rabbit@mq1", "rabbit@MQ2.example.com"], ["a", "b"]),
        (["rabbit@mq1.example.com", "rabbit@mq1.example.org"], ["a", "rabbit@mq1.example.org"]),
        (["rabbit@c", "c", "rabbit@10"], ["c", "c", "rabbit@10"]),
        (["r1@localhost", "r2@localhost"], ["d", "e"]),
        (["d@localhost", "a@localhost"], ["d", "e"]),
    ],
)
def test_rabbitmq_s_nodes_become_ours_on_the_same_hosts(given, ours):
    hosts = {"a": ["mq1.example.com"], "b": ["mq2"], "c": ["10.0.0.3"]}
    nodes = NodeNames(hosts | {"d": ["127.0.0.1"], "e": ["127.0.0.1"]})
    catalog, warnings = imported(with_policies({"ha-mode": "nodes", "ha-params": given}), nodes)
    assert catalog.vhost("/").policies["p0"].definition["ha-params"] == ours
    assert len(warnings) == sum("@" in name for name in ours)
