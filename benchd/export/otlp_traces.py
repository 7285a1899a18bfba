"""Spans, made from records once a request is over, so that tracing costs it nothing."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from benchd.core.record import Record
from benchd.core.request import Trace
from benchd.core.text import escape_controls
from benchd.export import otlp_settings

SPANS_PER_TRACE = 4  # the request, and its phases connect, wait and decode


class Traces(SpanExporter):
    """Turns records into spans, queues them for export, and counts the traces that are lost.

    The SDK drops spans silently when its queue is full or an export fails. So this class keeps its
    own count of the queue's length, and puts itself between the queue and the real exporter.
    `report` is told whether each export succeeded.
    """

    def __init__(
        self,
        exporter: SpanExporter,
        resource: Resource,
        scope: InstrumentationScope,
        report: Callable[[bool], None],
    ) -> None:
        self._exporter = exporter
        self._resource, self._scope = resource, scope
        self._report = report
        self._capacity = otlp_settings.whole_number("OTEL_BSP_MAX_QUEUE_SIZE", 2048)
        batch = min(
            self._capacity, otlp_settings.whole_number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)
        )
        # Each count is written by one thread only.
        self._queued = self._overflowed = self._dequeued = self._failed = 0
        self._queue = BatchSpanProcessor(self, self._capacity, max_export_batch_size=batch)

    def add(self, record: Record, attributes: dict[str, Any]) -> None:
        if self._queued - self._dequeued + SPANS_PER_TRACE > self._capacity:
            self._overflowed += 1
            return
        for span in self._spans(record, attributes):
            self._queued += 1
            self._queue.on_end(span)

    def dropped(self) -> int:
        return self._overflowed + self._failed

    def close(self) -> None:
        self._queue.shutdown()  # type: ignore[no-untyped-call]

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._dequeued += len(spans)
        result = SpanExportResult.FAILURE
        try:
            result = self._exporter.export(spans)
        finally:
            if result is SpanExportResult.FAILURE:
                self._failed += sum(span.parent is None for span in spans)
            self._report(result is SpanExportResult.SUCCESS)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _spans(self, record: Record, attributes: dict[str, Any]) -> list[ReadableSpan]:
        detail = record.detail
        assert detail and detail.span_id and record.trace_id
        trace_id, began = int(record.trace_id, 16), round(record.time * 1e9)

        def span(name: str, span_id: str, start: float, end: float, **more: Any) -> ReadableSpan:
            return ReadableSpan(
                name,
                SpanContext(trace_id, int(span_id, 16), False, TraceFlags(TraceFlags.SAMPLED)),
                resource=self._resource,
                instrumentation_scope=self._scope,
                start_time=began + round(start * 1e9),
                end_time=began + round(end * 1e9),
                **more,
            )

        root = span(
            escape_controls(f"{detail.operation} {detail.model}"),
            detail.span_id,
            0,
            detail.ended_after,
            kind=SpanKind.CLIENT,
            attributes={name: _escaped(value) for name, value in attributes.items()},
            status=Status(StatusCode.ERROR, record.error) if record.outcome.failed else Status(),
        )
        starts = [at for at in (0.0, detail.sent_after, detail.output_after) if at is not None]
        ends = [*starts[1:], detail.ended_after]
        phases = zip(("connect", "wait", "decode"), starts, ends, strict=False)
        return [root] + [
            span(name, os.urandom(8).hex(), start, end, parent=root.context)
            for name, start, end in phases
        ]


def _escaped(value: Any) -> Any:
    """Viewers print attributes as they are, and labels and prompts may come from anywhere."""
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    return escape_controls(value) if isinstance(value, str) else value


def sampler(clock: Callable[[], float] = time.monotonic) -> Callable[[], Trace | None]:
    """Samples one probe's requests as OTEL_TRACES_SAMPLER says, or else at most one per second."""
    configured = None
    if otlp_settings.setting("OTEL_TRACES_SAMPLER"):
        configured = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
    last = -math.inf

    def sample() -> Trace | None:
        nonlocal last
        if configured is None and clock() - last < 1:
            return None
        last, trace = clock(), Trace(os.urandom(16).hex(), os.urandom(8).hex())
        if configured is None:
            return trace
        decision = configured.should_sample(None, int(trace.trace_id, 16), "").decision
        return trace if decision is Decision.RECORD_AND_SAMPLE else None

    return sample
