"""Publishing and getting messages without a connection, for tools and people."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from broker.admin.audit import note, recorded, routine
from broker.admin.parts import Admin
from broker.protocol.errors import BrokerError, Unavailable
from broker.protocol.message import Message, Outcome, Settlement
from broker.ranges import Ranges
from broker.sessions.channel import Channel
from broker.sessions.session import Session
from broker.sessions.subscription import Fetched

# One get stops at the message that takes its bodies past this.
FETCHED_BYTES_MAX = 16 << 20


class Refused(Unavailable):
    """The message is not stored."""


class InDoubt(Unavailable):
    """It may be, so a retry may double it."""


class _Receipt:
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.routed = True
        self.error: BrokerError | None = None

    def on_resolved(self, numbers: Ranges, outcome: Outcome, reason: str) -> None:
        if outcome is Outcome.REFUSED:
            self.error = Refused(f"the message was refused: {reason}")
        elif outcome is Outcome.UNKNOWN:
            self.error = InDoubt(f"the message may or may not be stored: {reason}")
        self.ended.set()

    def on_returned(self, number: int, message: Message) -> None:
        self.routed = False

    def on_invalid(self, numbers: Ranges, error: BrokerError) -> None:
        self.error = error
        self.ended.set()


@contextmanager
def _channel(admin: Admin, session: Session, receipt: _Receipt) -> Iterator[Channel]:
    channel = Channel(admin.messaging, session, receipt)
    try:
        yield channel
    finally:
        channel.close()


@contextmanager
def before_sending() -> Iterator[None]:
    """Whatever the node cannot do in this block, the message is certainly not stored."""
    try:
        yield
    except Unavailable as error:
        raise Refused(f"the message was refused: {error}") from None


async def publish_one(admin: Admin, session: Session, message: Message) -> bool:
    """Returns, once it is confirmed, whether it reached a queue."""
    receipt = _Receipt()
    with ExitStack() as stack:
        with before_sending():
            await admin.metadata.lease.acquire()
            session.login.check()
            if reason := admin.messaging.gate.blocked_reason:
                raise Unavailable(reason)
            channel = stack.enter_context(_channel(admin, session, receipt))
        channel.publish(1, [message], mandatory=True)
        try:
            async with asyncio.timeout(2 * admin.config.publish_timeout_s):
                await receipt.ended.wait()
        except TimeoutError:
            raise InDoubt("the message may or may not be stored: no answer came") from None
    if receipt.error:
        raise receipt.error
    return receipt.routed


async def get_some(
    admin: Admin, session: Session, queue: str, count: int, how: Settlement
) -> tuple[list[Fetched], bool]:
    """Also returns whether the queue is known to have settled them."""
    with recorded(session, "queue.get", {"name": queue}):
        if how is Settlement.RELEASE:
            routine()
        fetched, is_settled = await _fetch_and_settle(admin, session, queue, count, how)
        note(settled=how.name.lower(), result=len(fetched))
        if not fetched:
            routine()
        return fetched, is_settled


async def _fetch_and_settle(
    admin: Admin, session: Session, queue: str, count: int, how: Settlement
) -> tuple[list[Fetched], bool]:
    """Settles only at the end, so that none comes twice, and only if the client is still there to
    be shown them. After an error all are back in place."""
    by_number: dict[int, Fetched] = {}
    with _channel(admin, session, _Receipt()) as channel:
        try:
            room = FETCHED_BYTES_MAX
            while len(by_number) < count and room > 0:
                session.require_open()
                if (each := await channel.get(queue, auto_ack=False)) is None:
                    break
                by_number[each.delivery.first] = each
                room -= sum(map(len, each.delivery.messages[0]))
            session.require_open()
        except BaseException:
            how = Settlement.RELEASE
            raise
        finally:
            fetched = _still_held(channel, by_number)
            for subscription, delivery, _ in fetched:
                subscription.settle(Ranges.span(delivery.first, delivery.first + 1), how)
        try:
            await channel.flush()
        except Unavailable:  # They may be gone from the queue, so they must be shown.
            return fetched, False
    return fetched, True


def _still_held(channel: Channel, by_number: dict[int, Fetched]) -> list[Fetched]:
    """A failover may have taken deliveries back, and they are then not this request's to settle."""
    return [
        each
        for number, each in by_number.items()
        if any(each.subscription is own and number in own.held for own in channel.subscriptions)
    ]
