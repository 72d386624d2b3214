import sys
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.catalog import commands
from broker.catalog.exchange_rules import check_deletable, new_binding
from broker.protocol.errors import AccessRefused, NotFound, PreconditionFailed
from tests.unit.catalog.driver import Driver
from tests.unit.seeded import seeded


def test_the_default_exchange_routes_by_queue_name(driver):
    driver.queue("a")
    driver.queue("b")
    assert driver.route("", "a") == ["a"]
    assert driver.route("", "b", "a", "b", "missing") == ["a", "b"]


def test_direct_needs_the_key_and_fanout_does_not(driver):
    for exchange in ("amq.direct", "amq.fanout"):
        driver.bind(exchange, "a", "red")
        driver.bind(exchange, "a", "green")
        driver.bind(exchange, "b", "\udcff")
    assert driver.route("amq.direct", "red", "green") == ["a"]
    assert driver.route("amq.direct", "\udcff") == ["b"]
    assert driver.route("amq.direct", "blue") == []
    assert driver.route("amq.fanout", "blue") == ["a", "b"]


def test_a_missing_exchange_or_vhost_routes_nowhere(driver):
    driver.queue("a")
    assert driver.route("missing", "a") == []
    assert driver.catalog.route("elsewhere", "", ["a"], b"") == []


def naive_topic_match(pattern, key):
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(naive_topic_match(pattern[1:], key[skip:]) for skip in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and naive_topic_match(pattern[1:], key[1:])


dotted = st.lists(st.sampled_from(["a", "b", "", "*", "#"]), max_size=5).map(".".join)


@seeded
@given(st.dictionaries(dotted, st.booleans(), max_size=12), st.lists(dotted, max_size=12))
def test_topic_matching_agrees_with_a_naive_model(patterns, keys):
    driver = Driver()
    for pattern in patterns:
        driver.bind("amq.topic", f"q:{pattern}", pattern)
    for pattern, is_kept in patterns.items():
        if not is_kept:
            driver.unbind("amq.topic", f"q:{pattern}", pattern)
    for key in keys:
        assert driver.route("amq.topic", key) == sorted(
            f"q:{pattern}"
            for pattern, is_kept in patterns.items()
            if is_kept and naive_topic_match(*(t.split(".") if t else [] for t in (pattern, key)))
        )


def test_a_pattern_that_would_backtrack_for_ever_is_answered(driver):
    driver.bind("amq.topic", "q", "#.a." * 60 + "z")
    assert driver.route("amq.topic", "a." * 120 + "y") == []
    assert driver.route("amq.topic", "a." * 120 + "z") == ["q"]


def naive_headers_match(mode, wanted, headers):
    verdicts = [
        name in headers and (value is None or repr(headers[name]) == repr(value))
        for name, value in wanted.items()
        if mode.endswith("with-x") or not name.startswith("x-")
    ]
    return any(verdicts) if mode.startswith("any") else all(verdicts)


header_tables = st.dictionaries(
    st.sampled_from(["a", "b", "x-c"]), st.sampled_from([None, 1, True, "1", [1], {"k": 1}])
)
modes = st.sampled_from(["all", "any", "all-with-x", "any-with-x"])


@seeded
@given(st.lists(st.tuples(modes, header_tables, st.booleans())), st.lists(header_tables))
def test_headers_matching_agrees_with_a_naive_model(bindings, messages):
    driver = Driver()
    for number, (mode, wanted, _) in enumerate(bindings):
        driver.bind("amq.headers", str(number), "", {"x-match": mode, **wanted})
    for number, (mode, wanted, is_kept) in enumerate(bindings):
        if not is_kept:
            driver.unbind("amq.headers", str(number), "", {**wanted, "x-match": mode})
    for headers in messages:
        assert driver.route("amq.headers", headers=headers) == sorted(
            str(number)
            for number, (mode, wanted, is_kept) in enumerate(bindings)
            if is_kept and naive_headers_match(mode, wanted, headers)
        )


def test_headers_compare_by_value_whatever_their_tags(driver):
    driver.bind("amq.match", "q", "", {"n": 5, "s": "text"})
    assert driver.route("amq.match", headers={"n": Decimal(5), "s": b"text"}) == ["q"]
    assert driver.catalog.route("/", "amq.match", [""], b"\x01nb\x05\x01sS\0\0\0\x04text")


def test_headers_that_cannot_be_read_match_as_none_do(driver):
    driver.bind("amq.match", "picky", "", {"n": 5})
    driver.bind("amq.match", "everything")
    assert driver.catalog.route("/", "amq.match", [""], b"\x01n?") == [driver.queue("everything")]


def lines_run(action):
    """A measure of work that does not depend on the machine."""
    events, previous = [], sys.gettrace()

    def trace(frame, event, argument):
        events.append(event)
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return events.count("line")


@pytest.mark.parametrize("exchange", ["amq.direct", "amq.topic", "amq.headers"])
def test_work_does_not_grow_with_unrelated_bindings(exchange):
    def work_among(others):
        driver = Driver()
        for number in range(others):
            driver.bind(exchange, f"q{number}", f"order.{number}", {"a": "order", "id": number})

        def bind_route_and_delete():
            driver.bind(exchange, "mine", "order.x", {"a": "order", "id": "x"})
            assert driver.route(exchange, "order.x", headers={"a": "order", "id": "x"}) == ["mine"]
            driver.apply(commands.DeleteQueue(driver.queue("mine")))

        return lines_run(bind_route_and_delete)

    assert work_among(300) < 1.1 * work_among(3)


def test_a_cycle_of_exchanges_gives_each_queue_one_copy(driver):
    for name in "abc":
        driver.exchange(name, "fanout")
        driver.bind(name, "shared")
    for source, destination in ("ab", "bc", "ca", "aa"):
        driver.link(source, destination)
    driver.bind("c", "last")
    assert driver.route("a") == ["last", "shared"]


def test_alternates_take_only_what_nothing_matched_and_chain_until_a_repeat(driver):
    for name, alternate in ("ab", "bc", "ca"):
        driver.exchange(name, arguments={"alternate-exchange": alternate})
    driver.bind("a", "first", "one")
    driver.bind("c", "third", "one")
    driver.bind("c", "third", "three")
    assert driver.route("a", "one") == ["first"]
    assert driver.route("a", "three") == ["third"]
    assert driver.route("a", "nothing") == []


def test_a_policy_sets_an_alternate_live_unless_an_argument_does(driver):
    driver.exchange("plain")
    driver.exchange("own", arguments={"alternate-exchange": "missing"})
    driver.bind("amq.fanout", "spare")
    assert driver.route("plain") == []
    driver.policy({"alternate-exchange": "amq.fanout"})
    assert driver.route("plain") == ["spare"]
    assert driver.route("own") == []
    assert driver.route("", "no such queue") == []
    driver.apply(commands.delete_policy("/", "p"))
    assert driver.route("plain") == []


def test_auto_delete_exchanges_follow_their_last_binding_down_a_chain(driver):
    chain = [f"x{number}" for number in range(1500)]
    for name in ["unbound", *chain]:
        driver.exchange(name, auto_delete=True)
    for place in range(1, len(chain)):
        driver.link(chain[place - 1], chain[place])
    driver.bind(chain[-1], "a")
    driver.bind(chain[-1], "b")
    driver.unbind(chain[-1], "a")
    assert driver.route(chain[0]) == ["b"]
    driver.apply(commands.DeleteQueue(driver.queue("b")))
    assert not any(driver.catalog.find_exchange("/", name) for name in chain)
    assert driver.catalog.find_exchange("/", "unbound")


def test_a_namesake_does_not_inherit_bindings(driver):
    driver.exchange("x")
    driver.link("amq.fanout", "x")
    driver.bind("x", "q")
    driver.bind("amq.direct", "q")
    driver.apply(commands.DeleteExchange("/", "x"))
    driver.apply(commands.DeleteQueue(driver.queue("q")))
    driver.exchange("x")
    driver.queue("q")
    assert not driver.catalog.vhost("/").bindings
    assert driver.route("x") == driver.route("amq.direct") == []


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda d: d.exchange(""), AccessRefused, "default exchange"),
        (lambda d: d.exchange("amq.mine"), AccessRefused, "reserved prefix"),
        (lambda d: d.exchange("y" * 256), PreconditionFailed, "255 bytes"),
        (lambda d: d.exchange("y", "odd"), PreconditionFailed, "unknown exchange type 'odd'"),
        (
            lambda d: d.exchange("x", "topic"),
            PreconditionFailed,
            "inequivalent arg 'type' for exchange 'x' in vhost '/': "
            "received 'topic' but current is 'direct'",
        ),
        (lambda d: d.exchange("x", durable=False), PreconditionFailed, "'durable'"),
        (lambda d: d.exchange("x", auto_delete=True), PreconditionFailed, "'auto_delete'"),
        (lambda d: d.exchange("x", internal=True), PreconditionFailed, "'internal'"),
        (
            lambda d: d.exchange("x", arguments={"alternate-exchange": "y"}),
            PreconditionFailed,
            "received 'y' but current is none",
        ),
        (
            lambda d: d.exchange("y", arguments={"alternate-exchange": 1}),
            PreconditionFailed,
            "invalid arg 'alternate-exchange'",
        ),
        (lambda d: d.apply(commands.DeleteExchange("/", "x", True)), PreconditionFailed, "in use"),
        (lambda d: check_deletable("/", "amq.topic"), AccessRefused, "deletion of system"),
        (lambda d: d.bind("", "q"), AccessRefused, "default exchange"),
        (lambda d: d.link("x", ""), AccessRefused, "default exchange"),
        (lambda d: d.bind("y", "q"), NotFound, "no exchange 'y' in vhost '/'"),
        (lambda d: d.link("x", "y"), NotFound, "no exchange 'y' in vhost '/'"),
        (lambda d: d.apply(commands.Bind("/", new_binding("x", "r"))), NotFound, "no queue 'r'"),
        (lambda d: new_binding("x", "q", "topic"), PreconditionFailed, "queue or an exchange"),
        (lambda d: d.bind("x", "q", "k" * 256), PreconditionFailed, "255 bytes"),
        (lambda d: d.bind("x", "q", "\ud800"), PreconditionFailed, "not valid text"),
        (lambda d: d.bind("amq.match", "q", "", {"x-match": 1}), PreconditionFailed, "x-match"),
    ],
)
def test_a_refusal_gives_its_reason_and_changes_nothing(driver, action, error, text):
    driver.exchange("x")
    driver.bind("x", "q")
    before = driver.catalog.dump()
    with pytest.raises(error, match=text):
        action(driver)
    assert driver.catalog.dump() == before


def test_repeating_or_undoing_nothing_succeeds(driver):
    driver.exchange("x")
    driver.bind("x", "q", "", {"a": 1, "b": 2})
    before = driver.catalog.dump()
    driver.exchange("amq.topic", "topic")
    driver.exchange("x\r\n", arguments={"unknown": 1})
    driver.bind("x", "q", "", {"b": 2, "a": 1})
    driver.unbind("x", "q")
    driver.unbind("missing", "gone")
    driver.apply(commands.DeleteExchange("/", "missing"))
    assert driver.catalog.dump() == before
