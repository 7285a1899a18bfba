"""A probe: the policy around one stream of requests to one target.

The runner says when a request is due, and the client sends it. The probe decides the rest: whether
it may be sent at all, what it holds, and what its outcome means for back-off, for detection and
for calibration.
"""

import asyncio
import contextlib
import functools
import math
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Cancel
from benchd.core.errors import UserError
from benchd.core.events import ConversationEnded, Emit, Skipped
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.request import Request, Trace
from benchd.core.tasks import in_thread
from benchd.load.calibrate import Calibration, Calibrator
from benchd.load.client import Call, Client, Response
from benchd.load.negotiation import REFUSED_FIELD
from benchd.load.short_output import ShortOutputCheck
from benchd.load.stalls import StallMonitor
from benchd.load.target import NO_ACTIVITY, Activity, Target
from benchd.load.template import RequestTemplate
from benchd.load.turns import Turns
from benchd.transport.credentials import header_values
from benchd.transport.failure import Failure, OutOfResources
from benchd.workload.conversation import LaterTurn
from benchd.workload.passes import PlannedRow
from benchd.workload.resolve import as_its_file_says
from benchd.workload.source import RequestSource

# The most seconds that the daemon waits, so that a hung server still gives failed requests.
FIRST_CALIBRATION_WAIT = 3.0
BUSY_RATE = 10  # requests per second
_SIGNS_OF_ANOTHER_SERVER = (Outcome.UNREACHABLE, Outcome.REJECTED, Outcome.BAD_STREAM)

Sampler = Callable[[], Trace | None]  # gives the IDs for the next request, if it is to be traced


class AttemptEnd(Struct, frozen=True):
    """Whether an attempt went without a failure, and the monotonic time at which it ended."""

    ok: bool
    at: float
    conversation: Turns | None = None  # if it has another turn


class PreparedRequest(Struct, frozen=True):
    """A row to send, and what was built of it ahead of its time, if anything was."""

    row: PlannedRow
    call: Call | None = None
    built_for: tuple[Client, Calibration] | None = None
    later_turns: tuple[LaterTurn, ...] = ()

    @property
    def size(self) -> int:
        """About how many bytes it holds: the encoded request, and its parts."""
        return 2 * len(self.call.body or b"") if self.call else 0


class _OpenConversation(NamedTuple):
    """What is needed to report a conversation's end."""

    started: float  # Unix time
    turns: int  # that were sent
    emit: Emit  # where its last turn went


class Probe:
    """One configured probe on one target.

    An `unattended` probe is the daemon's: it backs off from an overloaded server, retries a failed
    calibration, and takes an output that was cut short for a wrong one. A benchmark's probe sends
    what it was asked to, whatever happens, and judges lengths only with `checks_length`.
    """

    def __init__(
        self,
        target: Target,
        config: ProbeConfig,
        stalls: StallMonitor,
        *,
        unattended: bool = False,
        checks_length: bool = False,
        source: RequestSource | None = None,
        sampler: Sampler | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        """Reads the probe's dataset and secrets, and raises UserError.

        A probe that is given a `calibration` makes none of its own.
        """
        self.target, self.source = target, source or RequestSource(as_its_file_says(config))
        self.config = config = self.source.probe
        self.workload = config.fingerprint(self.source.digest)
        self.unattended, self._checks_length = unattended, unattended or checks_length
        self.paused = False
        self.in_flight = 0  # without the requests of calibration and diagnosis
        self.last_duration = 0.0  # seconds, of the last request that succeeded
        self.last_request: Request | None = None  # kept only if the server may have cached it
        self._stalls, self._sampler, self._clock = stalls, sampler, target.clock
        self.headers = header_values(config.headers)
        self._calibrator = Calibrator(target, config, stalls, logs=unattended, given=calibration)
        self._preparing = asyncio.Lock()
        self._server: Server | None = None
        self._client: Client | None = None
        self._unusable: Failure | None = None
        self._conversations: dict[Turns, _OpenConversation] = {}
        self._short_output = ShortOutputCheck(config)
        self._last_output_at = -math.inf  # of the requests that have ended
        self._whole_digest: asyncio.Future[str | None] | None = None
        self._repeats_prompts, self._converses = self.source.repeats_prompts, config.converses
        self._template: RequestTemplate | None = None
        self._template_for: tuple[Client, Calibration] | None = None

    @functools.cached_property
    def _rng(self) -> random.Random:
        """Made when it is first needed: it takes 2.9 kB, and most probes never draw from it."""
        return random.Random(self.config.seed)

    @property
    def calibration(self) -> Calibration:
        return self._calibrator.calibration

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
        """Why a request that is due now must be skipped."""
        if self.paused:
            return SkipReason.PAUSED
        backs_off = self.unattended and self._clock.monotonic() < self.target.backoff.until
        return SkipReason.BACKOFF if backs_off else None

    def activity(self) -> Activity:
        own = self.target.activity(self._client.dialect) if self._client else NO_ACTIVITY
        return Activity(own.open_since, max(own.last_output_at, self._last_output_at), own.size)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused

    def use_headers(self, headers: Mapping[str, str]) -> None:
        """Takes the values of the probe's headers after a secret was rotated."""
        self.headers.update(headers)  # in place, since calls that are under way hold them too

    def reseed_for_shard(self, shard: int) -> None:
        """Shards agree on the order of dataset rows, but must not all draw the same lengths."""
        for rng in (self._rng, self.source.rng):
            rng.seed(f"{rng.random()} {shard}")

    def close(self) -> None:
        self._calibrator.close()
        for conversation in list(self._conversations):
            self.end_conversation(conversation)

    def end_conversation(self, conversation: Turns) -> None:
        """Reports its end. One that would have gone on counts as cancelled."""
        started, turns, emit = self._conversations.pop(conversation)
        trace = conversation.trace
        event = ConversationEnded(
            time=round(self._clock.wall(), 6),
            target=self.target.config.name,
            probe=self.config.name,
            session=conversation.session,
            started=started,
            turns=turns,
            ending=conversation.ending or "cancelled",
            trace_id=trace.trace_id if trace else None,
            span_id=trace.span_id if trace else None,
        )
        emit(event)

    async def prepare(self) -> None:
        """Adapts to the server as it was last detected."""
        if self.unattended and self.source.dataset and not self._whole_digest:
            self._whole_digest = in_thread(self.source.whole_digest)
        async with self._preparing:
            await self.target.detect_if_stale()
            if self._server is self.target.server:
                return
            server = self._server = self.target.server
            self._client = self._unusable = None
            if server is None:
                return
            try:
                client = Client(self.target, server, self.config, self._stalls, self.workload)
                # A request that the API can never carry is refused now, not by a run of failures.
                example = self.source.content(self.source.first, self.calibration.fit)
                client.dialect.encode(example.request)
            except UserError as error:
                self._unusable = Failure(Outcome.REJECTED, str(error))
                return
            self._client = client
            longest_wait = FIRST_CALIBRATION_WAIT if self.unattended else None
            await self._calibrator.follow(server, self.headers, longest_wait)

    def skipped(self, reason: SkipReason, count: int = 1) -> Skipped:
        target, probe = self.target.config.name, self.config.name
        return Skipped(
            time=self._clock.wall(), target=target, probe=probe, reason=reason, count=count
        )

    async def attempt(
        self, planned: float, emit: Emit, work: PreparedRequest | Turns | None = None
    ) -> AttemptEnd:
        """Sends one request, which may be the next turn of a conversation.

        Emits exactly one record or skip, also if it is cancelled, and then the end of the
        conversation if it has ended.
        """
        conversation, response = work if isinstance(work, Turns) else None, None
        if self._client is None:
            emit(self._unsent(planned, self.problem, conversation))
        elif self.unattended and self.source.has_no_rows:  # repeating one row is another workload
            emit(self.skipped(SkipReason.RESOURCES))
        else:
            try:
                if isinstance(work, Turns):
                    call = work.call(planned, self._draw_cancellation())
                else:
                    prepared = work or PreparedRequest(self.source.first)
                    call, conversation = self._first_call(self._client, planned, prepared)
                response = await self._send(self._client, call, conversation, emit)
            except UserError as error:
                emit(self._unsent(planned, Failure(Outcome.REJECTED, str(error)), conversation))
            except OutOfResources:
                emit(self.skipped(SkipReason.RESOURCES))
        if conversation and (conversation.ending or not response):
            self.end_conversation(conversation)
            conversation = None
        if response is None:
            return AttemptEnd(False, self._clock.monotonic())
        is_ok = response.failure is None or not response.record.outcome.failed
        return AttemptEnd(is_ok, response.ended, conversation)

    def build(self, row: PlannedRow) -> PreparedRequest:
        """May be called in a thread. A row that cannot be built fails when it is attempted."""
        client, calibration = self._client, self.calibration
        if client and not self.source.has_no_rows:
            with contextlib.suppress(UserError):
                call, later_turns = self._content(row, calibration)
                call = replace(call, body=client.dialect.encode(call.request))
                return PreparedRequest(row, call, (client, calibration), later_turns)
        return PreparedRequest(row)

    def is_current(self, prepared: PreparedRequest) -> bool:
        """Whether neither the server nor the calibration has changed since it was built."""
        return self._is_current(prepared.built_for)

    def _is_current(self, built_for: tuple[Client, Calibration] | None) -> bool:
        return built_for == (self._client, self._calibrator.calibration)

    def _content(
        self, row: PlannedRow, calibration: Calibration
    ) -> tuple[Call, tuple[LaterTurn, ...]]:
        request, expect, later_turns = self.source.content(row, calibration.fit)
        return Call(calibration.adapted(request), expect=expect), later_turns

    def _template_of(self, client: Client) -> RequestTemplate | None:
        """Of the requests to this client, if they differ only in their prompts."""
        if not self._is_current(self._template_for):
            calibration = self.calibration
            self._template, config = None, self.config
            if self.source.is_uniform:
                example = self._content(self.source.first, calibration)[0].request
                is_busy = config.top_rate >= BUSY_RATE or not (config.open_loop or config.pace)
                self._template = RequestTemplate.of(
                    example, client.dialect.encode(example), is_busy
                )
            self._template_for = client, calibration
        return self._template

    def _first_call(
        self, client: Client, planned: float, prepared: PreparedRequest
    ) -> tuple[Call, Turns | None]:
        content, later_turns = prepared.call, prepared.later_turns
        body: bytes | None
        if template := self._template_of(client):
            (request, body), expect = template.next(), self.config.expect
        else:
            if content is None or not self.is_current(prepared):
                content, later_turns = self._content(prepared.row, self.calibration)
            request, body, expect = content.request, content.body, content.expect
        if self._repeats_prompts:
            self.last_request = request
        digest = self._whole_digest
        call = Call(
            request,
            self.headers,
            expect=expect,
            tokenizer=self.source.tokenizer,
            cancel=self.config.cancel and self._draw_cancellation(),
            trace=self._sampler() if self._sampler else None,
            planned=planned,
            body=body,
            dataset=digest.result() if digest and digest.done() else None,
        )
        if not self._converses:
            return call, None
        conversation = Turns(call, later_turns, self.config.session_header)
        return conversation.call(planned, call.cancel), conversation

    def _draw_cancellation(self) -> Cancel | None:
        cancel = self.config.cancel
        return cancel if cancel and self._rng.random() < cancel.share else None

    async def _send(
        self, client: Client, call: Call, conversation: Turns | None, emit: Emit
    ) -> Response:
        if conversation:
            known = self._conversations.get(conversation)
            started = known.started if known else round(self._clock.wall(), 6)
            self._conversations[conversation] = _OpenConversation(started, conversation.turn, emit)
        self.in_flight += 1
        try:
            response = await client.send(call, on_cancel=emit)
        finally:
            self.in_flight -= 1
        context_tokens = self._server.context_tokens if self._server else None
        if conversation:
            response = conversation.excused(response, context_tokens)
        if self._checks_length and self._server:
            response = self._short_output.checked(self._server, call.request, response)
        emit(response.record)
        self._react_to(response)
        if conversation:
            conversation.follow(response, context_tokens)
        return response

    def _react_to(self, response: Response) -> None:
        failure = response.failure
        if times := response.reply.output_times:
            self._last_output_at = max(self._last_output_at, times[-1])
        if failure is None:
            self.last_duration = response.ended - response.started
        self.target.update_backoff(failure, response.started)
        if failure and failure.outcome in _SIGNS_OF_ANOTHER_SERVER:
            self.target.suspect_change()
        answered = failure is None or failure.status in REFUSED_FIELD
        if answered and self.unattended and self._server and not self.withheld:
            self._calibrator.retry_if_failed(self._server, self.headers)

    def _unsent(
        self, planned: float, problem: Failure | None, conversation: Turns | None
    ) -> Record:
        """The record of a request that could not be sent. It fails, as does its conversation."""
        if conversation:
            conversation.ending = "failed"
        problem = problem or Failure(Outcome.UNREACHABLE, "the server is not detected yet")
        rejected = problem.outcome is Outcome.REJECTED
        return Record(
            time=round(self._clock.wall(), 6),
            target=self.target.config.name,
            probe=self.config.name,
            outcome=Outcome.REJECTED if rejected else Outcome.UNREACHABLE,
            lag_seconds=round(max(0.0, self._clock.monotonic() - planned), 9),
            good=False,
            session=conversation.session if conversation else None,
            turn=conversation.turn if conversation else None,
            workload=self.workload,
            group=self.target.config.group,
            status=problem.status,
            error=self.target.endpoint.printable(problem.message),
        )
