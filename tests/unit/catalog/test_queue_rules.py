import pytest

from broker.catalog import commands
from broker.protocol.errors import AccessRefused, PreconditionFailed, ResourceLocked
from broker.protocol.message import DURATION_MS_MAX
from tests.unit.catalog.driver import definition, owner_named


@pytest.mark.parametrize(
    ("given", "type", "size"),
    [
        ({}, "classic", 1),
        ({"type": "mirrored"}, "mirrored", 1),
        ({"arguments": {"x-queue-type": "mirrored"}}, "mirrored", 1),
        ({"arguments": {"x-queue-type": "quorum"}}, "quorum", 5),
        ({"type": "quorum", "arguments": {"x-quorum-initial-group-size": 3}}, "quorum", 3),
        ({"default_type": "quorum"}, "quorum", 5),
        ({"default_type": "quorum", "type": "classic"}, "classic", 1),
        ({"default_type": "quorum", "durable": False}, "classic", 1),
        ({"default_type": "quorum", "exclusive": True}, "classic", 1),
        ({"default_type": "quorum", "auto_delete": True}, "classic", 1),
        ({"default_type": "quorum", "server_named": True}, "classic", 1),
    ],
)
def test_the_type_comes_from_the_client_or_else_the_vhost(given, type, size):
    queue = definition(**given)
    assert (queue.type, queue.size) == (type, size)


def test_an_exclusive_queue_is_never_durable():
    assert not definition(exclusive=True, durable=True).durable


def test_line_breaks_leave_a_name_and_only_the_server_may_use_amq():
    assert definition("a\r\nb").name == "ab"
    assert definition("amq.gen-1", server_named=True).name == "amq.gen-1"
    with pytest.raises(AccessRefused, match="reserved prefix"):
        definition("am\nq.mine")


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"name": "ü" * 128}, "1 to 255 bytes, not 256"),
        ({"name": "\n"}, "1 to 255 bytes, not 0"),
        ({"name": "\udcff"}, "UTF-8"),
        ({"type": "stream"}, "expected one of classic, mirrored, quorum, got 'stream'"),
        ({"type": "quorum", "arguments": {"x-queue-type": "classic"}}, "contradicts"),
        ({"type": "quorum", "durable": False}, "invalid property 'non-durable' for queue 'q'"),
        ({"type": "quorum", "exclusive": True}, "invalid property 'exclusive-owner'"),
        ({"type": "quorum", "auto_delete": True}, "invalid property 'auto-delete'"),
        ({"type": "quorum", "server_named": True}, "invalid property 'server-named'"),
        ({"arguments": {"x-dead-letter-routing-key": "k"}}, "needs x-dead-letter-exchange"),
        ({"arguments": {"k": 2**64}}, "invalid arguments"),
        ({"arguments": {"k": "x" * 70_000}}, "over the limit"),
    ],
)
def test_an_invalid_declaration_is_refused_with_the_reason(given, text):
    with pytest.raises(PreconditionFailed, match=text):
        definition(**given)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("x-message-ttl", -1),
        ("x-message-ttl", "1000"),
        ("x-message-ttl", True),
        ("x-message-ttl", 1.5),
        ("x-message-ttl", None),
        ("x-message-ttl", DURATION_MS_MAX + 1),
        ("x-expires", 0),
        ("x-max-length", -1),
        ("x-max-length-bytes", -1),
        ("x-overflow", ["drop-head"]),
        ("x-dead-letter-exchange", 1),
        ("x-dead-letter-routing-key", "k" * 256),
        ("x-dead-letter-strategy", "twice"),
        ("x-delivery-limit", -2),
        ("x-consumer-timeout", 0),
        ("x-max-priority", 256),
        ("x-single-active-consumer", "true"),
        ("x-quorum-initial-group-size", 0),
        ("x-queue-leader-locator", "nearest"),
        ("x-queue-mode", "eager"),
        ("x-queue-type", {}),
    ],
)
def test_an_invalid_argument_is_refused_by_name(key, value):
    with pytest.raises(PreconditionFailed, match=f"invalid arg '{key}' for queue 'q' in vhost '/'"):
        definition(arguments={key: value})


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (
            {},
            {"durable": False},
            "inequivalent arg 'durable' for queue 'q' in vhost '/': "
            "received 'false' but current is 'true'",
        ),
        ({}, {"auto_delete": True}, "'auto_delete'"),
        ({}, {"arguments": {"x-max-length": 0}}, "received '0' but current is none"),
        ({"arguments": {"x-expires": 5}}, {}, "received none but current is '5'"),
        ({"type": "quorum"}, {"type": "classic"}, "received 'classic' but current is 'quorum'"),
        ({}, {"type": "mirrored"}, "received 'mirrored' but current is 'classic'"),
    ],
)
def test_a_different_redeclaration_is_refused(driver, first, second, text):
    driver.queue(**first)
    with pytest.raises(PreconditionFailed, match=text):
        driver.queue(**second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"type": "quorum"}, {}),
        ({}, {"default_type": "quorum"}),
        ({"default_type": "quorum"}, {"type": "quorum"}),
        ({"type": "mirrored"}, {"type": "classic"}),
        ({"arguments": {"colour": "red"}}, {"arguments": {"x-unknown": 1}}),
        ({"owner": owner_named(b"me", 1)}, {"owner": owner_named(b"me", 2)}),
    ],
)
def test_an_equivalent_redeclaration_finds_the_same_queue(driver, first, second):
    queue_id, created = driver.apply(commands.declare_queue(definition(**first)))
    assert created
    assert driver.apply(commands.declare_queue(definition(**second))) == (queue_id, False)


@pytest.mark.parametrize(
    "owners",
    [
        (owner_named(b"me"), owner_named(b"you")),
        (owner_named(b"me"), None),
        (None, owner_named(b"me")),
    ],
)
def test_exclusivity_must_agree(driver, owners):
    driver.queue(owner=owners[0])
    with pytest.raises(ResourceLocked, match="cannot obtain exclusive access to locked queue 'q'"):
        driver.queue(owner=owners[1])


def test_a_name_stays_text_in_an_error():
    with pytest.raises(PreconditionFailed) as refusal:
        definition("\x1b[2Jé", {"x-overflow": "\n" + "x" * 9999})
    assert str(refusal.value).isprintable()
    assert "'\\x1b[2Jé'" in str(refusal.value)
    assert len(str(refusal.value)) < 500
