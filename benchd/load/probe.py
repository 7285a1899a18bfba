"""One probe of one target: makes an attempt, and says what came of it."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from benchd.backends.dialect import Dialect, Server
from benchd.backends.table import dialect_for
from benchd.config.probe import Expect, ProbeConfig
from benchd.core.errors import UserError
from benchd.core.events import Emit, Event
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.request import Trace
from benchd.load.attempt import Attempt, record_of
from benchd.load.calibrate import REFUSED_FIELD, calibrate, uncalibrated
from benchd.load.judge import judge
from benchd.load.stalls import LATE_AFTER, StallMonitor
from benchd.load.target import Target
from benchd.transport.credentials import header_values
from benchd.transport.failure import Failure, OutOfResources, unforeseen
from benchd.transport.timing import Timing
from benchd.workload.source import PlannedRow, RequestSource, with_trace_timing

# How long a daemon holds back its load for a first calibration. A hung server must show.
CALIBRATION_PATIENCE = 3.0

_NOTHING = Expect()

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    ok: bool
    at: float


class Probe:
    def __init__(
        self,
        target: Target,
        config: ProbeConfig,
        watch: StallMonitor,
        unattended: bool = False,
        source: RequestSource | None = None,
    ) -> None:
        self.target, self.source = target, source or RequestSource(with_trace_timing(config))
        self.config = config = self.source.probe
        self.unattended = unattended
        self._rng = random.Random(config.seed)
        self.sample: Callable[[], Trace | None] = lambda: None
        self.in_flight = 0
        self.keep_text = self.paused = False
        self.calibration = uncalibrated(config)
        self._watch = watch
        self.headers = header_values(config.headers)
        self.workload = config.fingerprint(self.source.digest)
        self._preparing = asyncio.Lock()
        self._server: Server | None = None
        self._dialect: Dialect | None = None
        self._unusable: Failure | None = None
        self._calibrating: asyncio.Task[None] | None = None
        self._calibrated_for: tuple[str, str] | None = None
        self._answers_since_failed_calibration = 0

    @property
    def problem(self) -> Failure | None:
        """Why no request can be sent."""
        return self._unusable if self._server else self.target.problem

    @property
    def unprepared(self) -> bool:
        target = self.target
        return self._server is not target.server or target.stale or self._preparing.locked()

    @property
    def withheld(self) -> SkipReason | None:
        """Why nothing may be sent now. A benchmark sends what it was asked to, come what may."""
        if self.paused:
            return SkipReason.PAUSED
        backs_off = self.unattended and time.monotonic() < self.target.backoff.until
        return SkipReason.BACKOFF if backs_off else None

    async def prepare(self) -> None:
        """Adapts to what was last detected. Only the first calibration is waited for."""
        async with self._preparing:
            await self.target.freshen()
            if self._server is self.target.server:
                return
            server = self._server = self.target.server
            self._dialect = self._unusable = None
            if server is None:
                return
            try:
                dialect = dialect_for(server, self.config)
                # What can never be sent is refused now, not by a run full of failures.
                dialect.encode(
                    self.source.request(self.source.first, self.calibration.fit, True)[0]
                )
                self._dialect = dialect
            except UserError as error:
                self._unusable = Failure(Outcome.REJECTED, str(error))
                return
            before, self._calibrated_for = self._calibrated_for, (server.backend, server.model)
            if before != self._calibrated_for:
                calibrating = self._calibrate(server)
                if before is None:
                    patience = CALIBRATION_PATIENCE if self.unattended else None
                    await asyncio.wait([calibrating], timeout=patience)

    def reseed_for_shard(self, shard: int) -> None:
        """Shards agree on the order of rows, but must not all draw the same lengths."""
        for rng in (self._rng, self.source.rng):
            rng.seed(f"{rng.random()} {shard}")

    def close(self) -> None:
        if self._calibrating:
            self._calibrating.cancel()

    def _calibrate(self, server: Server) -> asyncio.Task[None]:
        async def run() -> None:
            before, started = self.calibration.caveat, time.monotonic()
            self.calibration = await calibrate(self.target, server, self.config, self.headers)
            self._heed(self.calibration.failure, started)
            if self.unattended and self.calibration.caveat not in (None, before):
                name = f"{self.target.config.name}/{self.config.name}"
                log.warning("%s: %s", name, self.calibration.caveat)

        self.close()
        self._calibrating = asyncio.create_task(run())
        return self._calibrating

    def skipped(self, reason: SkipReason, count: int = 1) -> Event:
        return Event(
            time=time.time(),
            target=self.target.config.name,
            event="skipped",
            probe=self.config.name,
            reason=reason,
            count=count,
        )

    async def attempt(self, planned: float, emit: Emit, row: PlannedRow | None = None) -> Ending:
        """Emits exactly one entry, also when it is cancelled."""
        server, dialect, calibration = self._server, self._dialect, self.calibration
        if not (server and dialect):
            emit(self._unsent(planned, self.problem))
            return Ending(False, time.monotonic())
        if self.unattended and self.source.starved:  # one row for ever is another workload
            emit(self.skipped(SkipReason.RESOURCES))
            return Ending(False, time.monotonic())
        try:
            request, expect = self.source.request(
                row or self.source.first, calibration.fit, calibration.force_length
            )
            body, reply, trace = dialect.encode(request), dialect.new_reply(request), self.sample()
        except UserError as error:
            emit(self._unsent(planned, Failure(Outcome.REJECTED, str(error))))
            return Ending(False, time.monotonic())
        cancel = self.config.cancel
        cancel = cancel if cancel and self._rng.random() < cancel.share else None
        reply.asked_tokens, reply.streamed = request.output_tokens, self.config.stream
        reply.cancel_at_tokens = (cancel and cancel.tokens) or 0
        reply.texts = [] if self.keep_text or self.source.tokenizer or expect != _NOTHING else None
        headers = {**self.headers, "X-Benchd": "probe"}
        if trace:
            headers["traceparent"] = f"00-{trace.trace_id}-{trace.span_id}-01"
        others, timing = self.target.in_flight, Timing(time.monotonic())
        sent = Attempt(server, dialect, request, reply, timing, trace, planned, others)
        failure: Failure | None = None
        try:
            async with self._open(timing):
                sending = self.target.send(dialect, body, headers, reply, timing)
                await (
                    _cancelled_after(cancel.after, sending) if cancel and cancel.after else sending
                )
            judge(request, reply, expect, self.source.tokenizer, self.target.endpoint)
        except OutOfResources:
            emit(self.skipped(SkipReason.RESOURCES))
            return Ending(False, time.monotonic())
        except asyncio.CancelledError:
            emit(self._record(sent, Failure(Outcome.CANCELLED, ""), time.monotonic()))
            raise
        except Exception as error:
            failure = self._explain(error, sent)
        now, stalls = time.monotonic(), self._watch.loop_stalls().stalls
        whole = failure is None or failure.outcome is Outcome.WRONG_OUTPUT
        ended = (whole and timing.received) or now
        if failure and failure.outcome is Outcome.TIMEOUT and stalls.around(now):
            ended = timing.started + self.config.timeout
        emit(self._record(sent, failure, max(ended, timing.sent or 0)))
        self._heed(failure, timing.started)
        self._learn(failure)
        return Ending(
            not (failure and failure.outcome.failed), ended if stalls.around(ended) else now
        )

    @contextlib.asynccontextmanager
    async def _open(self, timing: Timing) -> AsyncIterator[None]:
        """Counts the request as in flight, and times it out unless benchd took its time."""
        loop, deadline = asyncio.get_running_loop(), timing.started + self.config.timeout

        def expire() -> None:
            stalls, now = self._watch.loop_stalls().stalls, loop.time()
            before_sending = stalls.within(timing.started, timing.sent or now)
            limit.reschedule(now + before_sending + min(stalls.around(now), 10 * LATE_AFTER))

        self.in_flight += 1
        self.target.in_flight += 1
        timer = loop.call_at(deadline, expire)
        try:
            with self._watch.watching():
                async with asyncio.timeout(None) as limit:
                    yield
        finally:
            timer.cancel()
            self.in_flight -= 1
            self.target.in_flight -= 1

    def _explain(self, error: Exception, sent: Attempt) -> Failure:
        if sent.reply.status not in (None, 200) and not 300 <= (sent.reply.status or 0) < 400:
            return sent.reply.refused()  # however its body ended
        if isinstance(error, Failure):
            return error
        if not isinstance(error, TimeoutError):
            return unforeseen(error)
        stage = "no end" if sent.reply.output_times else "no output"
        stage = "no connection" if sent.timing.sent is None else stage
        return Failure(Outcome.TIMEOUT, f"{stage} within the timeout of {self.config.timeout:g} s")

    def _heed(self, failure: Failure | None, started: float) -> None:
        if failure and failure.outcome is Outcome.OVERLOADED:
            self.target.backoff.refused(started, time.monotonic(), failure.wait)
        elif failure is None or failure.outcome is Outcome.WRONG_OUTPUT:
            self.target.backoff.served(started)

    def _learn(self, failure: Failure | None) -> None:
        if failure and failure.outcome in (Outcome.UNREACHABLE, Outcome.REJECTED):
            self.target.suspect_change()
        answered = failure is None or failure.status in REFUSED_FIELD
        busy = self._calibrating and not self._calibrating.done()
        may_send = self.unattended and not (busy or self.withheld)
        if self._server and self.calibration.failure and answered and may_send:
            self._answers_since_failed_calibration += 1
            if self._answers_since_failed_calibration.bit_count() == 1:  # ever more rarely
                self._calibrate(self._server)

    def _unsent(self, planned: float, problem: Failure | None) -> Record:
        problem = problem or Failure(Outcome.UNREACHABLE, "the server is not detected yet")
        return Record(
            time=round(time.time(), 6),
            target=self.target.config.name,
            probe=self.config.name,
            outcome=Outcome.REJECTED
            if problem.outcome is Outcome.REJECTED
            else Outcome.UNREACHABLE,
            lag_seconds=round(max(0.0, time.monotonic() - planned), 9),
            good=False,
            workload=self.workload,
            group=self.target.config.group,
            status=problem.status,
            error=self.target.endpoint.printable(problem.message),
        )

    def _record(self, sent: Attempt, failure: Failure | None, ended: float) -> Record:
        loop_stalls = self._watch.loop_stalls()
        return record_of(self.target, self.config, self.workload, sent, failure, ended, loop_stalls)


async def _cancelled_after(seconds: float, sending: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(seconds):
            await sending
    except TimeoutError:
        raise Failure(Outcome.CANCELLED, "") from None
