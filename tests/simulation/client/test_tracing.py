"""OpenTelemetry spans, and the trace context in messages."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from broker.client import HandlerFailed
from tests.simulator.cluster import story


@pytest.fixture
def spans(monkeypatch):
    """A provider can be set only once in a process, so this one is patched in."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


@story(nodes=1)
async def test_a_trace_passes_through_a_handler_to_what_it_publishes(cluster, spans):
    client = await cluster.client()
    jobs, results = await client.declare_queue("jobs"), await client.declare_queue("results")
    cluster.background(
        jobs.serve(lambda message: results.publish_many([(b"", {"headers": {"a": 1}})]))
    )
    await jobs.publish(b"", message_id="job-1")
    await cluster.until_shown("results", messages=1)
    async with (await results.get()).process() as result:
        assert result.headers.keys() == {"a", "traceparent"}
    by_name = {span.name: span for span in spans()}
    chain = [
        by_name[name] for name in ("send jobs", "process jobs", "send results", "process results")
    ]
    assert [span.parent.span_id for span in chain[1:]] == [
        span.context.span_id for span in chain[:-1]
    ]
    assert [span.kind.name for span in chain] == ["PRODUCER", "CONSUMER"] * 2
    assert chain[1].links[0].context.span_id == chain[0].context.span_id
    assert dict(chain[1].attributes) == {
        "messaging.system": "mini-broker",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "jobs",
        "messaging.message.id": "job-1",
    }


@story(nodes=1)
async def test_a_failure_marks_the_spans_at_both_ends(cluster, spans):
    cluster.expect_traceback("the handler of 'q' failed")
    queue = await (await cluster.client()).declare_queue("q")
    cluster.background(queue.serve(lambda message: 1 / 0))
    with pytest.raises(HandlerFailed):
        await queue.request(b"")
    errors = {span.name: span.attributes["error.type"] for span in spans()}
    assert errors == {"process q": "ZeroDivisionError", "send q": "HandlerFailed"}
    assert not any(span.status.is_ok for span in spans())


@story(nodes=1)
async def test_without_a_provider_messages_carry_nothing(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    await queue.publish(b"")
    assert (await queue.get()).headers == {}
