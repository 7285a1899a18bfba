"""Writes up an attempt that has ended as its record."""

from typing import NamedTuple

from benchd.backends.dialect import Dialect, Server
from benchd.backends.reply import Reply
from benchd.config.probe import ProbeConfig
from benchd.core.record import Detail, Outcome, Record
from benchd.core.request import Request, Trace
from benchd.load.figures import figures_of
from benchd.load.stalls import LATE_AFTER, LoopStalls
from benchd.load.target import Target
from benchd.transport.failure import Failure
from benchd.transport.timing import Timing, wall_offset


class Attempt(NamedTuple):
    server: Server
    dialect: Dialect
    request: Request
    reply: Reply
    timing: Timing
    trace: Trace | None
    planned: float
    others: int  # requests already open on the target


def record_of(
    target: Target,
    probe: ProbeConfig,
    workload: str,
    sent: Attempt,
    failure: Failure | None,
    ended: float,
    loop_stalls: LoopStalls,
) -> Record:
    timing, reply, printable = sent.timing, sent.reply, target.endpoint.printable
    outcome = failure.outcome if failure else Outcome.OK
    figures = figures_of(
        outcome,
        timing,
        reply,
        ended,
        loop_stalls=loop_stalls,
        clock_jump=wall_offset() - timing.wall_offset,
        slo=probe.slo,
    )
    lag = max(0.0, timing.started - sent.planned)
    output_tokens, token_source = reply.tokens()
    first_event = reply.first_event_at if figures.ttft is not None else None
    detail = Detail(
        backend=sent.server.backend,
        model=sent.request.model or sent.server.model,
        operation=sent.dialect.operation,
        request=sent.request,
        chunk_gaps=figures.chunk_gaps,
        text=None if reply.texts is None else "".join(reply.texts),
        chunks=reply.chunks,
        echoed=reply.echoed,
        first_chunk_seconds=_since(timing.sent, first_event),
        response_id=printable(reply.response_id or "") if sent.trace else None,
        span_id=sent.trace.span_id if sent.trace else None,
        sent_after=_since(timing.started, timing.sent),
        output_after=_since(timing.started, next(iter(reply.output_times), None)),
        ended_after=ended - timing.started,
    )
    return Record(
        time=round(timing.started + timing.wall_offset, 6),
        target=target.config.name,
        probe=probe.name,
        outcome=outcome,
        ttft_seconds=_rounded(figures.ttft),
        tpot_seconds=_rounded(figures.tpot),
        duration_seconds=_rounded(figures.duration),
        input_tokens=reply.input_tokens,
        output_tokens=output_tokens,
        cached_tokens=reply.cached_tokens,
        token_source=token_source,
        lag_seconds=_rounded(lag),
        connect_seconds=_rounded(figures.connect),
        in_flight=sent.others,
        good=figures.good,
        late=figures.late or lag > LATE_AFTER,
        clock=("kernel" if timing.kernel else "monotonic") if timing.received else None,
        workload=workload,
        prefix_tokens=probe.prefix_tokens or None,
        group=target.config.group,
        model=sent.request.model,
        stream=probe.stream,
        finish_reason=printable(reply.finish_reason) if reply.finish_reason else None,
        status=failure.status if failure else None,
        error=printable(failure.message) or None if failure else None,
        trace_id=sent.trace.trace_id if sent.trace else None,
        detail=detail,
    )


def _since(start: float | None, moment: float | None) -> float | None:
    return None if start is None or moment is None else moment - start


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 9)
