"""Calibration: finds how many words make a prompt of the configured number of tokens.

It sends a few one-token requests that are not recorded, and fits a line through the server's own
token counts. The first of them settle which request fields the server accepts (negotiation.py).
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import ESSENTIAL_FIELDS, Dialect, Server
from benchd.backends.error_messages import MAX_ERROR_BODY
from benchd.config.probe import ProbeConfig
from benchd.core.record import Outcome
from benchd.core.request import AS_IT_IS, FEW_TOKENS, NEW_LIMIT_FIELD, Adaptation, Request
from benchd.core.tracebacks import without_traceback
from benchd.load.client import Call, Client, for_one_token
from benchd.load.negotiation import (
    FORCING_FIELD,
    REFUSED_FIELD,
    Choices,
    Objection,
    consequences,
    negotiate,
)
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.transport.failure import Failure, OutOfResources, unexpected_failure
from benchd.workload.calibration import PromptFit, fit, next_trial
from benchd.workload.synthetic import prompt
from benchd.workload.tokenizer import tokenizer_of

# A negotiation is a burst of requests, which may meet a hosted API's rate limit.
RATE_LIMIT_RETRIES, USUAL_RATE_LIMIT_WAIT, LONGEST_RATE_LIMIT_WAIT = 3, 1.0, 10.0

log = logging.getLogger(__name__)


class Calibration(Struct, frozen=True):
    """How to size a probe's prompts for one server, and which form of request it accepts."""

    fit: PromptFit
    force_length: bool = True  # a comparison turns it off if the other server refuses it
    failure: Failure | None = None
    adaptation: Adaptation = AS_IT_IS
    suspicion: str | None = None  # a likely reason for the failure
    error: str | None = None  # the failure's message, without secrets

    def adapted(self, request: Request) -> Request:
        """The request without what the server refuses."""
        if self.force_length and self.adaptation == AS_IT_IS:
            return request
        return _adapted(request, self.adaptation, self.force_length)

    def hints(self, error: str | None) -> list[str]:
        """What it knows that may explain why a request failed with this error."""
        earlier = self.error != error and self.error and f"an earlier request got {self.error}"
        return [hint for hint in (self.suspicion, earlier) if hint]

    @property
    def caveat(self) -> str | None:
        """What was changed for the server and what that costs, and whether calibration failed."""
        parts = list(consequences(self.adaptation))
        if self.failure:
            outcome = self.failure.outcome
            parts.append(f"calibration failed ({outcome}), so prompt lengths are a guess")
        return "; ".join(filter(None, [*parts, self.suspicion])) or None


def _adapted(request: Request, adaptation: Adaptation, may_force: bool = True) -> Request:
    tokens, least = request.output_tokens, adaptation.least_tokens
    may_force = may_force and FORCING_FIELD not in adaptation.without
    return replace(
        request,
        output_tokens=least if tokens < min(least, FEW_TOKENS) else tokens,
        force_length=request.force_length and may_force,
        adaptation=adaptation,
    )


class _Trials:
    """Sends one calibration's requests, and keeps the server's token counts."""

    def __init__(
        self,
        client: Client,
        probe: ProbeConfig,
        headers: Mapping[str, str],
        counts: dict[int, int],
        on_refusal: Callable[[], None],
    ) -> None:
        self._client, self._probe, self._headers = client, probe, headers
        self._counts, self._on_refusal = counts, on_refusal
        self._retries_left: int | None = None  # there are none before a refusal

    def request(self, words: int) -> Request:
        return Request(prompt(words, self._probe.prefix_tokens, self._probe.name), 1)

    async def send(self, words: int, adaptation: Adaptation) -> Objection | None:
        request = _adapted(self.request(words), adaptation)
        response = await self._client.send(Call(request, self._headers, purpose="calibration"))
        reply, failure = response.reply, response.real_failure
        if reply.input_tokens is not None:  # which holds even if the one token had no text
            self._counts[words] = reply.input_tokens
            return None
        if failure is None:
            return None
        if failure.outcome is Outcome.OVERLOADED and self._retries_left:
            self._retries_left -= 1
            await asyncio.sleep(min(failure.wait or USUAL_RATE_LIMIT_WAIT, LONGEST_RATE_LIMIT_WAIT))
            return await self.send(words, adaptation)
        if failure.status in REFUSED_FIELD:
            self._retries_left = RATE_LIMIT_RETRIES
            self._on_refusal()
        said = reply.raw_body[:MAX_ERROR_BODY].decode(errors="replace")
        return Objection(failure, f"{failure.message[:MAX_ERROR_BODY]} {said}")


def _choices(server: Server, probe: ProbeConfig, dialect: Dialect, request: Request) -> Choices:
    if server.triton_model:  # which is sent only the inputs that it declares
        return Choices([FORCING_FIELD], False, ())
    sent = msgspec.json.decode(dialect.encode(request), type=dict[str, Any]).keys()
    can_rename = "max_tokens" in sent and dialect.path.endswith("/chat/completions")
    lengths = {FEW_TOKENS, round(probe.output_lengths.mean)} - {1} if probe.generates else set()
    return Choices(
        sent - ESSENTIAL_FIELDS - probe.extra.keys(),
        can_rename and NEW_LIMIT_FIELD not in probe.extra,
        tuple(sorted(lengths)),
    )


async def calibrate(
    target: Target,
    server: Server,
    probe: ProbeConfig,
    headers: Mapping[str, str],
    stalls: StallMonitor,
    on_refusal: Callable[[], None] = lambda: None,
) -> Calibration:
    """Never raises. If the server gives no token count, one word is taken to be one token."""
    tokenizer, wanted = tokenizer_of(probe.tokenizer), round(probe.input_lengths.mean)
    counts: dict[int, int] = {}  # tokens, by the number of words in the prompt
    adaptation, failure = AS_IT_IS, None
    try:
        client = Client(target, server, for_one_token(probe, probe.timeout), stalls)
        trials, dialect = _Trials(client, probe, headers, counts, on_refusal), client.dialect
        if (dialect.counts_input or not server.triton_model) and (first := next_trial(wanted, {})):
            choices = _choices(server, probe, dialect, trials.request(first))
            adaptation, failure = await negotiate(choices, lambda each: trials.send(first, each))
        while counts and not failure and (words := next_trial(wanted, counts)):
            objection = await trials.send(words, adaptation)
            failure = objection.failure if objection else None
            if words not in counts:
                break
    except OutOfResources as error:
        failure = error.as_failure()
    except Exception as error:
        failure = unexpected_failure(error)
    if tokenizer and not counts:
        while words := next_trial(wanted, counts):
            counts[words] = len(tokenizer.encode(prompt(words), special=True))
    force_length = FORCING_FIELD not in adaptation.without
    suspicion = target.endpoint.printable(server.list_problem or "") if failure else None
    message = target.endpoint.printable(failure.message) if failure else None
    return Calibration(
        fit(wanted, counts),
        force_length,
        failure and without_traceback(failure),
        adaptation,
        suspicion,
        message,
    )


class Calibrator:
    """Keeps one probe's calibration current, in a task that runs beside the probe's load."""

    def __init__(
        self,
        target: Target,
        probe: ProbeConfig,
        stalls: StallMonitor,
        logs: bool,
        given: Calibration | None = None,
    ) -> None:
        """A `given` calibration is kept, and no other is made."""
        self.calibration = given or Calibration(fit(round(probe.input_lengths.mean), {}))
        self._is_given = given is not None
        self._target, self._probe, self._stalls, self._logs = target, probe, stalls, logs
        self._task: asyncio.Task[None] | None = None
        self._model: tuple[str, str] | None = None  # the backend and model last calibrated for
        self._answers_since_failure = 0
        self._was_refused = False

    async def follow(
        self, server: Server, headers: Mapping[str, str], longest_wait: float | None
    ) -> None:
        """Calibrates if the model is new. Waits only for the first, for `longest_wait` seconds.

        A server that refuses a request gets the probe's timeout too, since until the negotiation
        ends it would refuse the probe's requests as well.
        """
        before, self._model = self._model, (server.backend, server.model)
        if before != self._model and not self._is_given:
            task = self._start(server, headers)
            if before is None:
                await asyncio.wait([task], timeout=longest_wait)
                if self._was_refused:
                    await asyncio.wait([task], timeout=self._probe.timeout)

    def retry_if_failed(self, server: Server, headers: Mapping[str, str]) -> None:
        """Call it for each answer. It retries after the 1st, 2nd, 4th, 8th and so on."""
        if (
            self.calibration.failure
            and not self._is_given
            and (not self._task or self._task.done())
        ):
            self._answers_since_failure += 1
            if self._answers_since_failure.bit_count() == 1:
                self._start(server, headers)

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _note_refusal(self) -> None:
        self._was_refused = True

    def _start(self, server: Server, headers: Mapping[str, str]) -> asyncio.Task[None]:
        self.close()
        self._task = asyncio.create_task(self._calibrate(server, headers))
        return self._task

    async def _calibrate(self, server: Server, headers: Mapping[str, str]) -> None:
        target, probe = self._target, self._probe
        before, started = self.calibration.caveat, target.clock.monotonic()
        found = await calibrate(target, server, probe, headers, self._stalls, self._note_refusal)
        if found.failure and found.adaptation == AS_IT_IS:  # an outage says nothing of the fields
            known = self.calibration
            found = replace(found, force_length=known.force_length, adaptation=known.adaptation)
        self.calibration, self._task = found, None  # a task that has ended still takes memory
        target.update_backoff(self.calibration.failure, started)
        if self._logs and self.calibration.caveat not in (None, before):
            log.warning("%s/%s: %s", target.config.name, probe.name, self.calibration.caveat)
