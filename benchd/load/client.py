"""The client: sends one request to a target, and returns its record and its reply.

Every request that benchd sends to a model goes through `Client.send`: those of probes, of
calibration, of diagnosis and of `check`. The client times the request, enforces its timeout, checks
the output and classifies a failure. It has no policy: it never backs off or decides what to send,
and it repeats a request only if that was refused for a secret that has since been replaced.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.backends.reply import Reply, ReplyOptions
from benchd.backends.table import CANNOT_GENERATE, dialect_for, model_cannot_generate
from benchd.config.keys import Seconds
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import NO_EXPECTATION, Cancel, Expect
from benchd.core.record import Detail, Outcome, Record
from benchd.core.request import Request, Trace
from benchd.core.tasks import in_thread
from benchd.core.tracebacks import without_traceback
from benchd.load.figures import Figures, RecentFigures, figures_of
from benchd.load.forced_length import is_forced, is_known_to_force
from benchd.load.stalls import LATE_AFTER, LoopStalls, StallMonitor
from benchd.load.target import Target
from benchd.load.timeouts import Timeouts
from benchd.transport.deferral import LEAST_TOKENS, Deferral
from benchd.transport.failure import Failure, OutOfResources, unexpected_failure
from benchd.transport.timing import Timing
from benchd.workload.expectations import Answer, excerpt, failed_expectation
from benchd.workload.tokenizer import Tokenizer

MOST_CHARS_ON_LOOP = 2000  # a tokenizer takes about a millisecond for these
_LEAST_LENGTH_FIELDS = ("min_tokens", "min_length")  # these clash with asking for one token


class Call(Struct, frozen=True):
    """One request, and how the client is to treat it."""

    request: Request
    headers: Mapping[str, str] = {}
    purpose: str = "probe"  # sent as the X-Benchd header
    expect: Expect = NO_EXPECTATION
    tokenizer: Tokenizer | None = None  # counts the tokens that the server does not
    cancel: Cancel | None = None
    keep_text: bool = False
    keep_events: bool = False
    trace: Trace | None = None
    planned: float | None = None  # the monotonic time at which it was due
    body: bytes | None = None  # the request, if it is encoded already
    dataset: str | None = None  # the digest for its record
    session: str | None = None  # of its conversation
    turn: int | None = None


class Response(Struct, frozen=True):
    """What came of a call. `started` and `ended` are monotonic times."""

    record: Record
    reply: Reply
    failure: Failure | None
    started: float
    ended: float

    @property
    def real_failure(self) -> Failure | None:
        """For a request of so few tokens that none of them may have any text."""
        return None if self.reply.complete and not self.reply.output_times else self.failure


class Client:
    """Sends requests in the API, and with the timeout and SLO, that one probe configures."""

    def __init__(
        self,
        target: Target,
        server: Server,
        probe: ProbeConfig,
        stalls: StallMonitor,
        workload: str | None = None,
    ) -> None:
        """Raises UserError if the server does not have what the probe asks for."""
        self.dialect = dialect_for(server, probe)
        self._target, self._server, self._probe = target, server, probe
        self._stalls, self._clock, self._workload = stalls, target.clock, workload
        self._recent = RecentFigures()
        self._timeouts = Timeouts(probe.timeout, stalls)
        self._deferral: Deferral | None = None
        if probe.stream and not (probe.time_every_chunk or server.grpc):
            trusted = is_known_to_force(server, probe)
            users_wait = probe.converses or not probe.open_loop
            self._deferral = Deferral(target.transport_tuning, probe.timeout, trusted, users_wait)
        self._generates = probe.generates

    async def send(self, call: Call, on_cancel: Callable[[Record], None] | None = None) -> Response:
        """A server's failure is returned, not raised.

        It raises UserError if the API cannot carry the request, and OutOfResources if this
        machine cannot open a connection. If the calling task is cancelled, `on_cancel` gets the
        record first.
        """
        version = self._target.secrets_version
        response = await self._send_once(call, on_cancel)
        if response.failure is None:
            return response
        try:
            if not await self._target.has_newer_secrets(response.failure, version):
                return response
        except asyncio.CancelledError:
            if on_cancel:
                timing = Timing(response.started, self._clock)
                on_cancel(self._cancelled(call, response.reply, timing, 0, response.ended))
            raise
        # Without its planned time, since waiting for the secret is no lag of benchd's.
        return await self._send_once(replace(call, planned=None), on_cancel)

    async def _send_once(self, call: Call, on_cancel: Callable[[Record], None] | None) -> Response:
        body, reply = call.body or self.dialect.encode(call.request), self._new_reply(call)
        headers = {**call.headers, "X-Benchd": call.purpose}
        if self._probe.compression:
            headers["Accept-Encoding"] = "gzip"
        if call.trace:
            headers["traceparent"] = f"00-{call.trace.trace_id}-{call.trace.span_id}-01"
        others, timing = self._target.in_flight, Timing(self._clock.monotonic(), self._clock)
        failure: Failure | None = None
        try:
            await self._transmit(call, body, headers, reply, timing)
            for _ in reply.decode():
                await asyncio.sleep(0)
            if reply.finish_reason == "content_filter" != call.expect.finish_reason:
                raise Failure(Outcome.WRONG_OUTPUT, "a content filter ended the answer")
            if reply.texts is not None:
                await self._check_output(call, reply)
        except OutOfResources:
            raise
        except asyncio.CancelledError:
            if on_cancel:
                on_cancel(self._cancelled(call, reply, timing, others, self._clock.monotonic()))
            raise
        except Exception as error:
            failure = without_traceback(self._classify(without_traceback(error), reply, timing))
            reply.discard_body()
        now, loop_stalls = self._clock.monotonic(), self._stalls.loop_stalls()
        ended, outcome = now, failure.outcome if failure else Outcome.OK
        # The bytes that ended it, whether well or badly, may have waited in the kernel.
        end_waited = timing.ended_unread and not (timing.was_closed or outcome is Outcome.TIMEOUT)
        if failure is None or end_waited or outcome is Outcome.WRONG_OUTPUT:
            ended = max(timing.received or now, timing.sent or 0)
        elif outcome is Outcome.TIMEOUT:
            ended = min(self._timeouts.due(timing), now)
        figures = self._figures(outcome, reply, timing, ended, loop_stalls)
        # The figures tell how closely later streams must be watched.
        if figures.tpot:
            self._stalls.note_tpot(figures.tpot)
        if reply.deferral and reply.output_times:
            reply.deferral.note_ending(_was_safe_to_defer(reply, timing, figures), figures.tpot)
        record = self._record(call, reply, timing, others, failure, ended, figures)
        # If benchd noticed the end late, it is the reply's arrival, so the next lag shows that.
        was_late = end_waited or loop_stalls.stalls.around(ended)
        return Response(record, reply, failure, timing.started, ended if was_late else now)

    def _new_reply(self, call: Call) -> Reply:
        request, cancel = call.request, call.cancel
        has_expectation = call.expect is not NO_EXPECTATION and call.expect != NO_EXPECTATION
        may_defer = (
            request.output_tokens > LEAST_TOKENS and not cancel and is_forced(request, self._probe)
        )
        options = ReplyOptions(
            request.output_tokens,
            self._probe.stream,
            cancel_at_tokens=(cancel and cancel.tokens) or 0,
            keep_text=bool(call.keep_text or call.tokenizer or has_expectation),
            keep_events=call.keep_events,
            keep_id=call.trace is not None,
            deferral=self._deferral if may_defer else None,
        )
        return self.dialect.new_reply(request, options)

    async def _transmit(
        self, call: Call, body: bytes, headers: Mapping[str, str], reply: Reply, timing: Timing
    ) -> None:
        """Raises TimeoutError at the probe's timeout."""
        self._timeouts.start(timing)
        self._stalls.request_opened()
        if deferral := reply.deferral:
            deferral.open_requests += 1
        try:
            sending = self._target.send(self.dialect, call.request, body, headers, reply, timing)
            if call.cancel and call.cancel.after:
                await _cancel_after(call.cancel.after, sending)
            else:
                await sending
        except asyncio.CancelledError:
            if self._timeouts.stop(timing):
                raise TimeoutError from None
            raise
        finally:
            self._timeouts.stop(timing)
            self._stalls.request_closed()
            if deferral:
                deferral.open_requests -= 1

    async def _check_output(self, call: Call, reply: Reply) -> None:
        """For a complete reply whose text was kept. Raises a Failure if it is not as expected."""
        request, expect, tokenizer = call.request, call.expect, call.tokenizer
        is_uncounted = tokenizer and reply.input_tokens is None
        if tokenizer and is_uncounted and request.size(streamed=True) > MOST_CHARS_ON_LOOP:
            await in_thread(lambda: reply.count_with(tokenizer, request))
        elif tokenizer:
            reply.count_with(tokenizer, request)
        text, ids = "".join(reply.texts or ()), reply.token_ids or None
        if tokenizer and expect.token_ids and not ids:
            ids = tokenizer.encode(text)
        asked = request.output_tokens * reply.sequences
        fields = {**request.extra, **self._probe.extra}
        answer = Answer(
            text, ids, reply.tokens()[0], asked, reply.finish_reason, reply.tool_calls(), fields
        )
        if (fault := await failed_expectation(answer, expect)) is None:
            return
        problem, start = fault
        if start is not None:
            # Secrets are removed first, because the excerpt could cut one in half.
            shown = self._target.endpoint.without_secrets(answer.text.strip(), start)
            problem += f", but got {excerpt(shown, start)}"
            if expect.of_content and reply.finish_reason == "length":
                problem += f", cut off at the limit of {request.output_tokens} tokens"
        raise Failure(Outcome.WRONG_OUTPUT, problem)

    def _classify(self, error: Exception, reply: Reply, timing: Timing) -> Failure:
        if reply.status not in (None, 200) and not 300 <= (reply.status or 0) < 400:
            failure = reply.refused()  # the status counts, however the body ended
            if self._probe.generates and model_cannot_generate(self._server, failure):
                failure.message = f"{failure.message}; {CANNOT_GENERATE}"
            return failure
        if isinstance(error, Failure):
            return error
        if not isinstance(error, TimeoutError):
            return unexpected_failure(error)
        if timing.sent is None:
            missing = "no connection"
        elif reply.output_times:
            missing = "no end of the reply"
        else:
            missing = "no output"
        timeout = self._probe.timeout
        return Failure(Outcome.TIMEOUT, f"{missing} within the timeout of {timeout:g} s")

    def _figures(
        self, outcome: Outcome, reply: Reply, timing: Timing, ended: float, loop_stalls: LoopStalls
    ) -> Figures:
        return figures_of(
            outcome,
            timing,
            reply,
            ended,
            loop_stalls=loop_stalls,
            clock_jump=self._clock.wall_offset() - timing.wall_offset,
            slo=self._probe.slo,
            recent=self._recent,
        )

    def _cancelled(
        self, call: Call, reply: Reply, timing: Timing, others: int, ended: float
    ) -> Record:
        failure = Failure(Outcome.CANCELLED, "")
        figures = self._figures(failure.outcome, reply, timing, ended, self._stalls.loop_stalls())
        return self._record(call, reply, timing, others, failure, ended, figures)

    def _record(
        self,
        call: Call,
        reply: Reply,
        timing: Timing,
        others: int,
        failure: Failure | None,
        ended: float,
        figures: Figures,
    ) -> Record:
        """`others` is the number of requests that were already open on the target."""
        probe, target, trace = self._probe, self._target.config, call.trace
        printable, identifier = self._target.endpoint.printable, self._target.endpoint.identifier
        lag = 0.0 if call.planned is None else max(0.0, timing.started - call.planned)
        output_tokens, token_source = reply.tokens()
        first_event = reply.first_event_at if figures.ttft is not None else None
        incomplete = call.request.constrained and not failure and _met_length_limit(call, reply)
        detail = Detail(
            backend=self._server.backend,
            model=call.request.model or identifier(self._server.model),
            operation=self.dialect.operation,
            request=call.request,
            chunk_gaps=figures.chunk_gaps,
            gap_weight=timing.gap_weight,
            ended_unread=timing.ended_unread and not failure,
            first_chunk_seconds=_since(timing.sent, first_event),
            response_id=identifier(reply.response_id or "") if trace else None,
            span_id=trace.span_id if trace else None,
            parent_span_id=trace.parent_id if trace else None,
            sent_after=_since(timing.started, timing.sent),
            output_after=_since(timing.started, next(iter(reply.output_times), None)),
            ended_after=ended - timing.started,
        )
        return Record(
            time=round((timing.started + timing.wall_offset) * 1e6) / 1e6,
            target=target.name,
            probe=probe.name,
            outcome=failure.outcome if failure else Outcome.OK,
            ttft_seconds=_rounded(figures.ttft),
            tpot_seconds=_rounded(figures.tpot),
            duration_seconds=_rounded(figures.duration),
            input_tokens=reply.input_tokens,
            output_tokens=output_tokens,
            cached_tokens=reply.cached_tokens,
            token_source=token_source,
            lag_seconds=_rounded(lag),
            connect_seconds=_rounded(figures.connect),
            in_flight=others,
            good=figures.good and not incomplete,
            late=figures.late or lag > LATE_AFTER,
            buffered=figures.buffered,
            truncated=_is_truncated(call.request, reply),
            incomplete=incomplete,
            inputs=None if self._generates else 1 + len(call.request.more_prompts),
            session=call.session,
            turn=call.turn,
            clock=("kernel" if timing.kernel else "monotonic") if timing.received else None,
            workload=self._workload,
            dataset=call.dataset,
            prefix_tokens=probe.prefix_tokens or None,
            warm_system=bool(probe.system or probe.warm_system),
            group=target.group,
            model=call.request.model,
            stream=probe.stream,
            finish_reason=identifier(reply.finish_reason) if reply.finish_reason else None,
            status=failure.status if failure else None,
            error=printable(failure.message) if failure and failure.message else None,
            trace_id=trace.trace_id if trace else None,
            detail=detail,
        )


def for_one_token(probe: ProbeConfig, timeout: float) -> ProbeConfig:
    """The probe's settings, for requests that have one prompt and ask for one token."""
    extra = {name: value for name, value in probe.extra.items() if name not in _LEAST_LENGTH_FIELDS}
    return replace(probe, extra=extra, batch_size=1, timeout=Seconds(timeout))


async def _cancel_after(seconds: float, sending: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(seconds):
            await sending
    except TimeoutError:
        raise Failure(Outcome.CANCELLED, "") from None


def _was_safe_to_defer(reply: Reply, timing: Timing, figures: Figures) -> bool:
    """Whether a stream like this has the same figures if its middle is read in one piece."""
    left = reply.tokens_left()
    has_full_length = left is not None and left <= 1  # the last token may have no chunk
    is_paced = not (figures.buffered or figures.began_with_burst)
    return has_full_length and is_paced and not timing.ended_unread


def _met_length_limit(call: Call, reply: Reply) -> bool:
    """Earlier versions of vLLM give `tool_calls` as the reason even for a call cut short."""
    used_all = (reply.output_tokens or 0) >= call.request.output_tokens * reply.sequences
    return reply.finish_reason == "length" or (used_all and reply.finish_reason != "stop")


def _is_truncated(request: Request, reply: Reply) -> bool:
    """Some servers leave the cached tokens out of their count."""
    if not reply.input_tokens:
        return False
    return reply.input_tokens + (reply.cached_tokens or 0) < request.least_input_tokens


def _since(start: float | None, moment: float | None) -> float | None:
    return None if start is None or moment is None else moment - start


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e9) / 1e9  # quicker than round(x, 9)
