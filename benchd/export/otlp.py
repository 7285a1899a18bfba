"""Sends traces and metrics to a collector, from threads that no request waits for."""

import asyncio
import functools
import importlib
import itertools
import logging
import os
import time
from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.metrics.export import MetricExportResult
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from benchd import __version__
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.events import (
    Entry,
    Removed,
)
from benchd.core.record import Record
from benchd.core.request import Trace
from benchd.core.tasks import in_thread
from benchd.export import otlp_metrics, otlp_settings
from benchd.export.genai import SCHEMA_URL, GenAi
from benchd.export.metrics import Metrics
from benchd.export.otlp_traces import Traces, sampler

log = logging.getLogger(__name__)


class Otlp:
    def __init__(self, metrics: Metrics, traces_over: str | None, metrics_over: str | None) -> None:
        # The libraries log every retry, and quote headers that they cannot parse.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        own = Resource.create({"service.name": "benchd", "service.version": __version__})
        self._resource = own.merge(OTELResourceDetector().detect())
        self._scope = InstrumentationScope("benchd", __version__, SCHEMA_URL)
        self._metrics, self._since = metrics, time.time_ns()
        self._probes: dict[tuple[str, str], GenAi] = {}
        self._failing: set[str] = set()
        self._failed_exports = 0
        self._with_prompts = otlp_settings.is_true(
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
        )
        self._traces = self._metric_exporter = None
        if traces_over:
            exporter = _exporter(traces_over, "trace_exporter", "OTLPSpanExporter")
            report = functools.partial(self._report, "traces")
            self._traces = Traces(exporter, self._resource, self._scope, report)
            metrics.dropped["traces"] = self._traces.dropped
        if metrics_over:
            interval = otlp_settings.whole_number("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000
            self._metric_exporter = _exporter(metrics_over, "metric_exporter", "OTLPMetricExporter")
            self._exporting = asyncio.create_task(self._keep_exporting(interval))
            metrics.dropped["metrics"] = lambda: self._failed_exports

    def add_probe(self, target: TargetConfig, probe: ProbeConfig) -> None:
        self._probes[target.name, probe.name] = GenAi(target, probe)

    def new_sampler(self) -> Callable[[], Trace | None] | None:
        return sampler() if self._traces else None

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Removed) and entry.probe:
            del self._probes[entry.target, entry.probe]
        elif isinstance(entry, Record):
            probe = self._probes[entry.target, entry.probe]
            if self._metric_exporter:
                probe.add(entry)
            if self._traces and entry.trace_id:
                attributes = probe.span_attributes(entry, self._with_prompts)
                if cost := self._metrics.costs.estimate(entry.target):
                    joules = cost.joules_per_token * (entry.output_tokens or 0)
                    attributes["benchd.energy.estimated_joules"] = joules
                    attributes["benchd.energy.basis"] = cost.basis
                self._traces.add(entry, attributes)

    async def close(self) -> None:
        flushed = in_thread(self._traces.close) if self._traces else None
        if self._metric_exporter:
            self._exporting.cancel()
            await self._export_metrics()
        if flushed:
            await flushed

    async def _keep_exporting(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self._export_metrics()

    async def _export_metrics(self) -> None:
        genai = [probe.families() for probe in self._probes.values()]
        families = itertools.chain(self._metrics.families(), *genai)
        data = await otlp_metrics.snapshot(families, self._resource, self._scope, self._since)
        exporter: Any = self._metric_exporter
        try:
            worked = await in_thread(lambda: exporter.export(data)) is MetricExportResult.SUCCESS
        except Exception:
            worked = False
        self._failed_exports += not worked
        self._report("metrics", worked)

    def _report(self, signal: str, worked: bool) -> None:
        if worked and signal in self._failing:
            self._failing.discard(signal)
            log.info("the OTLP collector takes %s again", signal)
        elif not worked and signal not in self._failing:
            self._failing.add(signal)
            log.warning("the OTLP collector does not take %s; they are dropped and counted", signal)


def _exporter(protocol: str, module: str, name: str) -> Any:
    """Imports only the transport that is used. Each reads its own OTEL_* variables."""
    transport = protocol.partition("/")[0]
    exporters = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}")
    try:
        return getattr(exporters, name)()
    except Exception as error:
        kind = type(error).__name__
        raise UserError(f"an OTEL_EXPORTER_OTLP_* variable is not valid ({kind})") from None
