"""A conversion changes a queue's type and nothing else."""

from dataclasses import replace
from random import Random

from broker.catalog import commands
from broker.catalog.catalog import Catalog
from broker.protocol.tables import encode_table
from tests.unit.catalog.driver import through_msgpack
from tests.unit.catalog.scenarios import TYPES, convert, random_cluster, set_random_policy

OF_THE_TYPE = dict.fromkeys(("persists_all", "keeps_deliveries", "shows_delivery_count"))
MIRRORED = {"ha-mode": "all", "dead-letter-exchange": "dlx"}


def test_no_conversion_changes_a_setting():
    for seed in range(100):
        random = Random(seed)
        driver = random_cluster(random)
        catalog = driver.catalog
        for queue_id in 2 * list(catalog.queues):
            before = replace(catalog.settings(queue_id), **OF_THE_TYPE)
            convert(driver, queue_id, random.choice(TYPES))
            assert replace(catalog.settings(queue_id), **OF_THE_TYPE) == before, seed
            if (type := catalog.queues[queue_id].type) != "classic":
                assert (catalog.mirroring(queue_id) is None) == (type == "quorum"), seed
            if random.random() < 0.3:
                set_random_policy(driver, random)
        restored = Catalog()
        restored.load(through_msgpack(catalog.dump()))
        assert all(restored.settings(each) == catalog.settings(each) for each in catalog.queues)


def test_a_kept_policy_follows_edits_until_it_is_deleted(driver):
    driver.policy(MIRRORED)
    queue_id = driver.queue()
    convert(driver, queue_id, "quorum")
    driver.policy(MIRRORED | {"message-ttl": 5})
    settings = driver.catalog.settings(queue_id)
    assert (settings.dead_letter_exchange, settings.message_ttl_ms) == ("dlx", 5)
    assert driver.catalog.mirroring(queue_id) is None
    driver.apply(commands.delete_policy("/", "p"))
    driver.policy(MIRRORED)
    assert driver.catalog.settings(queue_id).dead_letter_exchange is None


def test_a_policy_for_the_new_type_applies_once_it_is_changed(driver):
    driver.policy({"max-length": 1}, apply_to="quorum_queues")
    queue_id = driver.queue()
    convert(driver, queue_id, "quorum")
    driver.policy({"max-length": 1}, apply_to="quorum_queues")
    assert driver.catalog.settings(queue_id).length_max is None
    driver.policy({"max-length": 2}, apply_to="quorum_queues")
    assert driver.catalog.settings(queue_id).length_max == 2


def test_records_and_commands_of_format_1_give_the_settings_that_they_gave(driver):
    policy = "p", "", encode_table({"delivery-limit": 3, "overflow": "reject-publish"}), 0, "queues"
    driver.apply(("set_policy", "/", policy))
    driver.apply(("set_policy", "/", ("ha", "^b", encode_table(MIRRORED), 1, "all")))
    arguments = encode_table({"x-overflow": "drop-head"})
    for name in "ab":
        record = 0, "/", name, "classic", True, False, arguments, None, (), (), 1, None, 0
        queue_id, _ = driver.apply(("declare_queue", record))
    driver.apply(("convert_queue", queue_id, "quorum", ["node"]))
    assert [
        (each.delivery_limit, each.overflow, each.dead_letter_exchange)
        for each in map(driver.catalog.settings, driver.catalog.queues)
    ] == [(3, "drop-head", None), (3, "reject-publish", None)]
