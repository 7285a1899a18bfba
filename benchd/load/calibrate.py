"""Calibration: finds how many words make a prompt of the configured number of tokens.

It sends a few one-token requests that are not recorded, and fits a line through the server's own
token counts. The same requests show whether the server accepts the fields that force the length
of the output, and that ask for token counts in a stream.
"""

import asyncio
import logging
import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.load.client import Call, Client, for_one_token
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.transport.failure import Failure, OutOfResources, unexpected_failure
from benchd.workload.calibration import PromptFit, fit, next_trial
from benchd.workload.synthetic import prompt
from benchd.workload.tokenizer import tokenizer_of

REFUSED_FIELD = (400, 422)  # the statuses with which servers refuse a field that they do not know
_USAGE_FIELDS = re.compile("stream_options|include_usage")

log = logging.getLogger(__name__)


class Calibration(Struct, frozen=True):
    """How to size a probe's prompts for one server, and whether its output can be forced."""

    fit: PromptFit
    force_length: bool = True
    failure: Failure | None = None
    ask_for_usage: bool = True

    def adapted(self, request: Request) -> Request:
        """The request without what the server refuses."""
        force_length = request.force_length and self.force_length
        return replace(request, force_length=force_length, ask_for_usage=self.ask_for_usage)

    @property
    def caveat(self) -> str | None:
        if self.failure:
            return f"calibration failed ({self.failure.outcome}), so prompt lengths are a guess"
        return None if self.force_length else "the server refuses to force the output length"


async def calibrate(
    target: Target,
    server: Server,
    probe: ProbeConfig,
    headers: Mapping[str, str],
    stalls: StallMonitor,
) -> Calibration:
    """Never raises. If the server gives no token count, one word is taken to be one token."""
    tokenizer, wanted = tokenizer_of(probe.tokenizer), round(probe.input_lengths.mean)
    counts: dict[int, int] = {}  # tokens, by the number of words in the prompt
    force_length, ask_for_usage, failure = True, True, None

    async def count(words: int, force_length: bool) -> int | None:
        nonlocal ask_for_usage
        text = prompt(words, probe.prefix_tokens, probe.name)
        request = Request(text, 1, force_length, ask_for_usage=ask_for_usage)
        response = await client.send(Call(request, headers, purpose="calibration"))
        if ask_for_usage and _refuses_usage(response.failure):
            ask_for_usage = False
            return await count(words, force_length)
        # A single token may have no text, which is a failure, but the prompt's count still holds.
        if response.failure and response.reply.input_tokens is None:
            raise response.failure
        return response.reply.input_tokens

    async def first_count(words: int) -> tuple[int | None, bool]:
        """Tries twice with a forced length, since one refusal may have another cause."""
        for _ in range(2):
            try:
                return await count(words, True), True
            except Failure as refused:
                if refused.status not in REFUSED_FIELD:
                    raise
        return await count(words, False), False

    try:
        client = Client(target, server, for_one_token(probe, probe.timeout), stalls)
        while client.dialect.counts_input and (words := next_trial(wanted, counts)):
            if counts:
                tokens = await count(words, force_length)
            else:
                tokens, force_length = await first_count(words)
            if tokens is None:
                break
            counts[words] = tokens
    except OutOfResources as error:
        failure = Failure(Outcome.UNREACHABLE, f"benchd cannot open a connection: {error}")
    except Exception as error:
        failure = error if isinstance(error, Failure) else unexpected_failure(error)
    if tokenizer and not counts:
        while words := next_trial(wanted, counts):
            counts[words] = len(tokenizer.encode(prompt(words), special=True))
    return Calibration(fit(wanted, counts), force_length, failure, ask_for_usage)


def _refuses_usage(failure: Failure | None) -> bool:
    """Earlier versions of Triton's OpenAI frontend do, with a message that names the field."""
    return bool(failure and failure.status and _USAGE_FIELDS.search(failure.message))


class Calibrator:
    """Keeps one probe's calibration current, in a task that runs beside the probe's load."""

    def __init__(
        self, target: Target, probe: ProbeConfig, stalls: StallMonitor, logs: bool
    ) -> None:
        self.calibration = Calibration(fit(round(probe.input_lengths.mean), {}))
        self._target, self._probe, self._stalls, self._logs = target, probe, stalls, logs
        self._task: asyncio.Task[None] | None = None
        self._model: tuple[str, str] | None = None  # the backend and model last calibrated for
        self._answers_since_failure = 0

    async def follow(
        self, server: Server, headers: Mapping[str, str], longest_wait: float | None
    ) -> None:
        """Calibrates if the model is new. Waits only for the first, for `longest_wait` seconds."""
        before, self._model = self._model, (server.backend, server.model)
        if before != self._model:
            task = self._start(server, headers)
            if before is None:
                await asyncio.wait([task], timeout=longest_wait)

    def retry_if_failed(self, server: Server, headers: Mapping[str, str]) -> None:
        """Call it for each answer. It retries after the 1st, 2nd, 4th, 8th and so on."""
        if self.calibration.failure and not (self._task and not self._task.done()):
            self._answers_since_failure += 1
            if self._answers_since_failure.bit_count() == 1:
                self._start(server, headers)

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _start(self, server: Server, headers: Mapping[str, str]) -> asyncio.Task[None]:
        self.close()
        self._task = asyncio.create_task(self._calibrate(server, headers))
        return self._task

    async def _calibrate(self, server: Server, headers: Mapping[str, str]) -> None:
        target, probe = self._target, self._probe
        before, started = self.calibration.caveat, target.clock.monotonic()
        self.calibration = await calibrate(target, server, probe, headers, self._stalls)
        target.update_backoff(self.calibration.failure, started)
        if self._logs and self.calibration.caveat not in (None, before):
            log.warning("%s/%s: %s", target.config.name, probe.name, self.calibration.caveat)
