"""An export can be imported, here and by RabbitMQ, and every queue keeps its settings."""

import json
from pathlib import Path
from random import Random

import pytest

from broker.catalog import names
from broker.catalog.policy_export import Target
from broker.catalog.policy_rules import MIRROR_KEYS, choose_policy, effective_definition, new_policy
from broker.catalog.rabbitmq_export import export_cluster
from broker.protocol.document_parts import parts_of
from broker.protocol.tables import encode_table
from tests.unit.catalog.driver import Driver
from tests.unit.catalog.scenarios import (
    behaviour,
    carried,
    imported,
    rabbitmq_chooses,
    random_cluster,
)

SEEDS = range(100)
# Random policies on real RabbitMQ nodes: what they exported, and what each queue had in effect.
RECORDED = [
    json.loads(line) for line in Path(__file__).with_name("rabbitmq.jsonl").read_text().splitlines()
]
RECORDED_TYPES = {"a": "classic", "ab": "quorum", "c": "classic", "abc": "quorum"}


def exactly(table):
    return encode_table(dict(sorted(table.items())))


def meaning(catalog):
    vhost = catalog.vhost("/")
    queues = {
        queue.name: (
            (queue.type, queue.declared_type, catalog.settings(queue.id)),
            (catalog.mirroring(queue.id), catalog.leader_locator_of(queue)),
            exactly(queue.arguments),
        )
        for queue in catalog.queues.values()
    }
    exchanges = {name: exactly(each.arguments) for name, each in vhost.exchanges.items()}
    policies = vhost.policies, vhost.operator_policies
    return queues, exchanges, set(vhost.bindings), policies, vhost.topic_permissions


def alternate_of(catalog, name):
    vhost = catalog.vhost("/")
    policy = choose_policy(vhost.policies.values(), vhost.exchanges[name])
    return policy and policy.definition.get("alternate-exchange")


def in_rabbitmq(document, queue, major):
    """Its effective definition there."""
    kind, tables = "quorum" if queue.type == "quorum" else "classic", []
    imposed = [row["value"] for row in document["parameters"]]
    for rows in document["policies"], imposed:
        row = rabbitmq_chooses(rows, queue.name, kind, major)
        rules = dict(row["definition"]) if row else {}
        tables.append([new_policy("p", "", carried(rules, kind), may_be_empty=True)])
    return effective_definition(queue._replace(type=kind, policy_exceptions=()), *tables)


@pytest.mark.parametrize("major", [None, 3, 4])
def test_an_import_of_an_export_changes_nothing(major):
    for seed in SEEDS:
        source = random_cluster(Random(seed)).catalog
        exported = export_cluster(source, Target(major))
        copy, warnings = imported(exported)
        assert (meaning(copy), warnings) == (meaning(source), []), seed
        assert export_cluster(copy, Target(major)) == exported, seed


def test_arguments_at_their_limit_come_back(driver):
    driver.queue("q", {"k": "x" * (names.ARGUMENTS_BYTES_MAX - 7)})
    exported = export_cluster(driver.catalog) | {"users": []}
    assert imported(exported)[0].find_queue("/", "q")


def test_an_edit_of_an_exported_likeness_counts(driver):
    driver.queue("q", {"kept": b"a", "changed": b"b", "removed": b"c"})
    exported = export_cluster(driver.catalog) | {"users": []}
    exported["queues"][0]["arguments"] = {"kept": "a", "changed": "new"}
    arguments = imported(exported)[0].find_queue("/", "q").arguments
    assert arguments == {"kept": b"a", "changed": "new"}


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["rabbit_version"])
def test_an_import_gives_each_queue_what_rabbitmq_gave_it(case):
    document = {key: case[key] for key in ("rabbit_version", "policies", "parameters")}
    document["queues"] = [{"name": name, "type": type} for name, type in RECORDED_TYPES.items()]
    document["exchanges"] = [{"name": "ab", "type": "direct"}]
    catalog, _ = imported(document, vhost="/")
    for queue in catalog.queues.values():
        had, has = case["effective"][queue.name], catalog.effective_definition(queue)
        assert carried(has, queue.type) == carried(had, queue.type), queue.name
        assert ("delivery-limit" in has) == ("delivery-limit" in had), queue.name
        # The model that the next test relies on agrees with the real thing.
        assert in_rabbitmq(document, queue, int(case["rabbit_version"][0])) == carried(
            had, queue.type
        )
    assert alternate_of(catalog, "ab") == case["alternate"]


@pytest.mark.parametrize(("written_for", "major"), [(None, 3), (None, 4), (3, 3), (4, 4)])
def test_an_export_gives_each_queue_in_rabbitmq_what_it_has_here(written_for, major):
    for seed in SEEDS:
        random = Random(seed)
        catalog = random_cluster(random).catalog
        document = export_cluster(catalog, Target(written_for))
        for section in "policies", "parameters":
            random.shuffle(document[section])  # Ties fall anyhow.
            assert len({row["name"] for row in document[section]}) == len(document[section])
            for rules in (row.get("value", row)["definition"] for row in document[section]):
                assert rules and (major == 3 or rules.keys().isdisjoint(MIRROR_KEYS))
                assert major == 4 or rules.get("delivery-limit") != -1
        for queue in catalog.queues.values():
            facts = (
                queue.arguments,
                "quorum" if queue.type == "quorum" else "classic",
                written_for == 3,
            )
            here = behaviour(
                catalog.effective_definition(queue), *facts, catalog.settings(queue.id)
            )
            there = behaviour(in_rabbitmq(document, queue, major), *facts)
            if facts[1] == "classic" and queue.rules_type == "quorum":
                del here["overflow"], there["overflow"]  # No policy beats its argument there.
            assert there == here, (seed, queue.name)
            row = rabbitmq_chooses(document["policies"], queue.name, "exchange", major)
            alternate = row and row["definition"].get("alternate-exchange")
            assert alternate == alternate_of(catalog, queue.name), (seed, queue.name)
            if written_for == 4 and queue.type == "quorum":
                row = rabbitmq_chooses(document["policies"], queue.name, "quorum", major)
                assert "delivery-limit" in row["definition"], "or it has RabbitMQ's default"


@pytest.mark.parametrize(("entries_max", "bytes_max"), [(8, 10**6), (10**6, 3000)])
def test_an_export_too_large_for_one_import_goes_in_parts(entries_max, bytes_max):
    for seed in SEEDS[:20]:
        source, driver = random_cluster(Random(seed)).catalog, Driver()
        exported = export_cluster(source)
        exported["queues"].append({"vhost": "/", "name": "skipped", "type": "stream"})
        exported["bindings"].append(exported["bindings"][0] | {"destination": "skipped"})
        parts = list(parts_of(exported, entries_max, bytes_max))
        assert len(parts) > 1
        for part in parts:
            document = json.loads(part)
            assert len(part) <= bytes_max and sum(map(len, document.values())) <= entries_max
            imported(document, driver=driver)
        assert meaning(driver.catalog) == meaning(source), seed
