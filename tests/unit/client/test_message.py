"""A message that is built by hand, as an application's tests do."""

import pytest

from broker.client import Message, blocking


def test_it_has_what_it_was_given():
    message = Message(json={"size": "é"}, routing_key="jobs", headers={"a": 1}, redelivered=True)
    assert (message.json(), message.content_type) == ({"size": "é"}, "application/json")
    assert (message.routing_key, message.headers, message.redelivered) == ("jobs", {"a": 1}, True)
    assert Message(json=None).body == b"null"
    assert Message(json=1, content_type="text/x-count").content_type == "text/x-count"


async def test_it_remembers_its_first_settlement():
    message = Message(b"")
    assert message.settlement is None
    await message.nack(requeue=False)
    await message.ack()
    assert message.settlement == "rejected"


def test_a_blocking_one_does_too():
    failing, passing = blocking.Message(b""), blocking.Message(b"")
    with pytest.raises(KeyError), failing.process():
        raise KeyError
    with passing.process():
        pass
    assert (failing.settlement, passing.settlement) == ("requeued", "acked")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({}, TypeError), ({"body": b"", "json": 1}, TypeError), ({"json": float("nan")}, ValueError)],
)
def test_a_body_is_bytes_or_valid_json(arguments, error):
    with pytest.raises(error):
        Message(**arguments)


def test_json_may_start_with_a_byte_order_mark():
    assert Message("[1]".encode("utf-8-sig")).json() == [1]
