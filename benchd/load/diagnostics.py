"""Sends a target's diagnostic requests beside its probes. core/diagnostic.py says what they are.

The requests borrow one probe's API and headers, and start with its shared prefix. Otherwise they
would push that prefix out of a server that caches one prompt for each slot, as llama.cpp does.
If the probe repeats its prompts, a round ends by sending its last one again, for the same reason.
If it has a `session_header`, each round is a session, which a router keeps on one replica.
They are sent only while that probe may send, and only while they have the target to themselves.
A target that the probes never leave idle gets the round trip alone.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.core.diagnostic import Diagnostic
from benchd.core.errors import UserError
from benchd.core.events import Emit
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.core.tracebacks import without_traceback
from benchd.core.wakeup import Wakeup
from benchd.load.client import Call, Client, Response, for_one_token
from benchd.load.diagnostic_plan import LongPrompt, RoundSchedule
from benchd.load.probe import Probe
from benchd.load.stalls import StallMonitor
from benchd.transport.failure import Failure, OutOfResources, unexpected_failure
from benchd.workload import synthetic

PURPOSE = "diagnostic"
# The probes wait for a round, so a request is given up after this many seconds, or after this many
# times what the probe's own last request, or the last round, took.
LEAST_TIMEOUT, TIMEOUT_FACTOR = 5.0, 3


class _Withheld(Exception):
    """The probe was paused, or began to back off, in the middle of a round."""


def lending_probe(probes: Iterable[Probe]) -> Probe:
    """The probe whose settings the diagnostic requests borrow. One that generates comes first."""

    def preference(probe: Probe) -> tuple[bool, int, bool, bool]:
        config, repeats = probe.config, probe.source.repeats_prompts
        return config.generates, config.prefix_tokens, repeats, bool(config.session_header)

    return max(probes, key=preference)


class DiagnosticSender:
    """Sends rounds of diagnostic requests to one probe's target, and emits each round."""

    def __init__(
        self,
        probe: Probe,
        stalls: StallMonitor,
        emit: Emit,
        block_seconds: Callable[[], float],
        known_extra_words: Callable[[], int | None] = lambda: None,
    ) -> None:
        """`known_extra_words` gives the length with which the prefill baseline was learned."""
        self.probe = probe
        self._target, self._clock = probe.target, probe.target.clock
        self._stalls, self._emit = stalls, emit
        self._block_seconds, self._known_extra_words = block_seconds, known_extra_words
        self._schedule = RoundSchedule(self._clock.monotonic())
        self._long = LongPrompt()
        self._last_seconds = 0.0  # for which the last round occupied the server
        self._session = ""  # of the current round
        self._hurried = Wakeup()

    def hurry(self) -> None:
        """Sends a few rounds now, to explain an alarm."""
        self._schedule.hurry()
        self._hurried.set()

    async def run(self, delay: float = 0.0) -> None:
        """Runs until it is cancelled. The first round comes one block and `delay` seconds in."""
        self._target.exclusive.add_senders(1)
        try:
            await asyncio.sleep(self._block_seconds() + delay)
            await self._send_rounds()
        finally:
            self._target.exclusive.add_senders(-1)

    async def _send_rounds(self) -> None:
        while True:
            wait = self._schedule.next_round(self._block_seconds()) - self._clock.monotonic()
            if wait <= 0:
                await asyncio.sleep(0)
            if await self._hurried.take(wait):
                continue  # the next round may be sooner now
            if not self._may_send():
                await asyncio.sleep(self._block_seconds())
            elif diagnostic := await self._round():
                self._last_seconds, failed = diagnostic.server_seconds, diagnostic.outcome.failed
                cost = self._last_seconds * self._target.exclusive.senders
                now = self._clock.monotonic()
                self._schedule.round_ended(now, cost, failed, self._block_seconds())
                self._emit(diagnostic)

    def _may_send(self) -> bool:
        probe, server = self.probe, self._target.server
        if server is None or probe.unprepared or probe.problem or probe.withheld:
            return False
        return self._target.config.sends_diagnostics(server.backend)

    async def _round(self) -> Diagnostic | None:
        fields: dict[str, Any] = {}
        failure = None
        async with self._target.exclusive.when_idle(self._block_seconds()) as is_held:
            server = self._target.server
            if server is None or not self._may_send():
                return None
            started, self._session = self._clock.monotonic(), os.urandom(8).hex()
            prompts_started = None
            try:
                fields["round_trip_seconds"] = await self._round_trip()
                if is_held:
                    prompts_started = self._clock.monotonic()
                    await self._send_prompts(server, fields)
            except (_Withheld, OutOfResources):
                pass
            except UserError as error:
                failure = Failure(Outcome.REJECTED, str(error))
            except Exception as error:
                failure = error if isinstance(error, Failure) else unexpected_failure(error)
                without_traceback(error)
                if failure.outcome is Outcome.OVERLOADED:
                    self._target.update_backoff(failure, started)
            if self.probe.paused:
                fields.clear()  # or they would look current for as long as the pause lasts
            if prompts_started is not None:
                fields["server_seconds"] = round(self._clock.monotonic() - prompts_started, 6)
        return Diagnostic(
            time=round(self._clock.wall(), 6),
            target=self._target.config.name,
            probe=self.probe.config.name,
            outcome=failure.outcome if failure else Outcome.OK,
            error=self._target.endpoint.printable(failure.message) if failure else None,
            **fields,
        )

    @property
    def _headers(self) -> dict[str, str]:
        name = self.probe.config.session_header
        return {**self.probe.headers, **({name: self._session} if name else {})}

    @property
    def _timeout(self) -> float:
        generous = max(
            LEAST_TIMEOUT, TIMEOUT_FACTOR * max(self.probe.last_duration, self._last_seconds)
        )
        return min(generous, self.probe.config.timeout)

    async def _round_trip(self) -> float | None:
        headers, timeout = {**self._headers, "X-Benchd": PURPOSE}, self._timeout
        with contextlib.suppress(TimeoutError), self._stalls.monitoring():
            async with asyncio.timeout(timeout):
                timing = await self._target.round_trip(headers)
            assert timing.sent is not None and timing.received is not None
            stalls = self._stalls.loop_stalls().stalls
            is_late = stalls.within(timing.sent, timing.received) or timing.received <= timing.sent
            return None if is_late else round(timing.received - timing.sent, 9)
        raise Failure(Outcome.TIMEOUT, f"no response to a round trip within {timeout:g} s")

    async def _send_prompts(self, server: Server, fields: dict[str, Any]) -> None:
        config = for_one_token(self.probe.config, self._timeout)
        client = Client(self._target, server, config, self._stalls)
        await self._time_prompts(client, server, fields)
        if last := self.probe.last_request:
            # How this one ends says nothing of the round.
            with contextlib.suppress(Failure):
                await self._send(client, replace(last, output_tokens=1, more_prompts=()))

    async def _time_prompts(self, client: Client, server: Server, fields: dict[str, Any]) -> None:
        """Adds each time to `fields` as it is measured, so that a failure loses none."""
        config, fit = self.probe.config, self.probe.calibration.fit
        prefix_words = round(config.prefix_tokens / fit.tokens_per_word)
        minimal_words = prefix_words + synthetic.UNIQUE_WORDS
        long_prompt = self._long
        long_prompt.follow(self._known_extra_words())

        text = synthetic.prompt(minimal_words, prefix_words, config.name)
        minimal = await self._send(client, Request(text, 1))
        fields["minimal_seconds"] = minimal_seconds = _seconds(minimal)
        if minimal.reply.input_tokens and minimal.reply.cached_tokens is not None:
            fields["minimal_tokens"] = max(
                0, minimal.reply.input_tokens - minimal.reply.cached_tokens
            )

        long_prompt.fit_context(server.context_tokens, minimal.reply.input_tokens or minimal_words)
        extra_words = long_prompt.extra_words
        text = synthetic.prompt(minimal_words + extra_words, prefix_words, config.name)
        try:
            long = await self._send(client, Request(text, 1))
        except Failure as failure:
            if failure.outcome in (Outcome.REJECTED, Outcome.SERVER_ERROR):
                long_prompt.refused()
            raise
        fields["long_seconds"] = long_seconds = _seconds(long)
        if minimal_seconds and long_seconds:
            fixed = minimal_seconds - (fields["round_trip_seconds"] or 0.0)
            long_prompt.measured(fixed, long_seconds - minimal_seconds, self._block_seconds())
        if not long_prompt.is_settled:
            return
        counted = (long.reply.input_tokens or 0) - (minimal.reply.input_tokens or 0)
        fields["extra_words"] = extra_words
        fields["extra_tokens"] = (
            counted if counted > 0 else round(extra_words * fit.tokens_per_word)
        )

        fields["repeated_seconds"] = _seconds(await self._send(client, Request(text, 1)))

    async def _send(self, client: Client, request: Request) -> Response:
        if self.probe.withheld:
            raise _Withheld
        request = self.probe.calibration.adapted(request)
        response = await client.send(Call(request, self._headers, purpose=PURPOSE))
        if failure := response.real_failure:
            raise failure
        return response


def _seconds(response: Response) -> float | None:
    """A single token may have no text, and then the request has a duration but no TTFT."""
    record = response.record
    return None if record.late else record.ttft_seconds or record.duration_seconds
