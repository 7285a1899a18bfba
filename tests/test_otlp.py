"""What a collector receives."""

import threading

import pytest
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from benchd.export import otlp_settings
from benchd.export.otlp_traces import Traces, sampler
from benchd.scrape.cost import EnergyCosts, Estimate
from benchd.transport.listener import serving
from tests.helpers import bench, record
from tests.scripted import page
from tests.test_prometheus import DETAIL


class Collector:
    def __init__(self):
        self.spans, self.metrics, self.raw = [], {}, b""

    async def receive(self, request):
        self.raw += (body := await request.read())
        if request.path.endswith("traces"):
            [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
            self.spans += resource.scope_spans[0].spans
        else:
            [resource] = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.metrics = {metric.name: metric for metric in resource.scope_metrics[0].metrics}
        self.resource = attributes(resource.resource)
        return web.Response()


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


@pytest.fixture
async def collector(monkeypatch):
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/{signal}", collector.receive)
    async with serving(app, "127.0.0.1", 0) as address:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(address))
        yield collector


async def test_a_trace_has_its_phases_and_joins_the_servers(server, collector):
    _, [sent] = await bench(server.url, extra={"temperature": 0, "stop": "x"})
    root, *phases = collector.spans
    assert (root.name, root.kind, root.trace_id.hex()) == ("chat m", 3, sent.trace_id)
    assert (
        server.measured[0].headers["traceparent"] == f"00-{sent.trace_id}-{root.span_id.hex()}-01"
    )
    assert [span.name for span in phases] == ["connect", "wait", "decode"]
    assert {span.parent_span_id for span in phases} == {root.span_id}
    starts, ends = ([getattr(s, f"{e}_time_unix_nano") for s in phases] for e in ("start", "end"))
    assert [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *ends]
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.usage.input_tokens": 64,
        "gen_ai.usage.output_tokens": 16,
        "server.port": server.port,
    }
    assert expected.items() <= attributes(root).items()
    assert collector.resource["service.name"] == "benchd"
    assert server.measured[0].prompt.encode() not in collector.raw


async def test_the_standard_variables_are_followed(server, collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "canary")
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    server.answer = page({"error": "died"}, 500)
    await bench(server.url, requests=3, concurrency=3)
    roots = [span for span in collector.spans if span.kind == 3]
    assert [(s.status.message, attributes(s)["error.type"]) for s in roots] == [
        ("HTTP 500: died", "server_error")
    ] * 3
    assert collector.resource["service.name"] == "canary"
    assert server.measured[0].prompt.encode() in collector.raw


async def test_metrics_cover_the_requests_that_are_not_traced(server, collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    await bench(server.url, requests=5)
    assert not collector.spans and not any("traceparent" in r.headers for r in server.received)
    usage = collector.metrics["gen_ai.client.token.usage"].histogram.data_points
    found = {attributes(point)["gen_ai.token.type"]: (point.count, point.sum) for point in usage}
    assert found == {"input": (5, 320), "output": (5, 80)}
    assert collector.metrics["benchd_output_tokens_total"].sum.data_points[0].as_int == 80


async def test_a_span_carries_an_energy_estimate_once_there_is_one(server, collector, monkeypatch):
    await bench(server.url)
    monkeypatch.setattr(EnergyCosts, "estimate", lambda *_: Estimate(0.5, "server", 100))
    await bench(server.url)
    before, after = (attributes(span) for span in collector.spans if span.kind == 3)
    assert "benchd.energy.estimated_joules" not in before
    assert (after["benchd.energy.estimated_joules"], after["benchd.energy.basis"]) == (8, "server")


def test_by_default_one_request_a_second_is_traced():
    now = 0
    sample, traced = sampler(lambda: now), []
    for tick in range(400):
        now = tick / 128
        traced += [now] if sample() else []
    assert traced == [0, 1, 2, 3]


def test_a_dead_collector_blocks_nothing_and_every_lost_trace_is_counted(monkeypatch):
    gives_up, reports = threading.Event(), []

    class Hanging(SpanExporter):
        def export(self, spans):
            gives_up.wait()
            return SpanExportResult.FAILURE

    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "40")
    traces = Traces(Hanging(), Resource.get_empty(), None, reports.append)
    for _ in range(100):
        traces.add(record(trace_id="a" * 32, detail=DETAIL), {})
    assert traces.dropped() >= 80
    gives_up.set()
    traces.close()
    assert traces.dropped() == 100 and set(reports) == {False}


@pytest.mark.parametrize(
    ("variables", "protocols"),
    [
        ({}, [None, None]),
        ({"EXPORTER_OTLP_ENDPOINT": "http://c:4317"}, ["grpc", "grpc"]),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://c:4318/v1/traces"}, ["http/protobuf", None]),
        ({"EXPORTER_OTLP_ENDPOINT": "c:4317", "TRACES_EXPORTER": "none"}, [None, "grpc"]),
        ({"EXPORTER_OTLP_ENDPOINT": "c:4317", "SDK_DISABLED": "TRUE"}, [None, None]),
    ],
)
def test_otlp_is_off_without_an_endpoint(monkeypatch, variables, protocols):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert [otlp_settings.protocol(signal) for signal in ("TRACES", "METRICS")] == protocols
