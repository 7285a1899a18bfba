"""Sizes a probe's prompts, with one-token requests that are not recorded."""

import asyncio
import time
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Server
from benchd.backends.table import dialect_for
from benchd.config.probe import ProbeConfig
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.load.target import Target
from benchd.transport.failure import Failure, OutOfResources, unforeseen
from benchd.transport.timing import Timing
from benchd.workload.calibration import Fit, fit, next_trial
from benchd.workload.synthetic import prompt
from benchd.workload.tokenizer import tokenizer_of

REFUSED_FIELD = (400, 422)
_LEAST_LENGTH_FIELDS = ("min_tokens", "min_length")  # they clash with asking for one token


class Calibration(Struct, frozen=True):
    fit: Fit
    force_length: bool = True
    failure: Failure | None = None

    @property
    def caveat(self) -> str | None:
        if self.failure:
            return f"calibration failed ({self.failure.outcome}), so prompt lengths are a guess"
        return None if self.force_length else "the server refuses to force the output length"


def uncalibrated(probe: ProbeConfig) -> Calibration:
    return Calibration(fit(round(probe.input_lengths.mean), {}))


async def calibrate(
    target: Target, server: Server, probe: ProbeConfig, headers: Mapping[str, str]
) -> Calibration:
    """Never raises: with no count from the server, a word is taken for a token."""
    extra = {k: v for k, v in probe.extra.items() if k not in _LEAST_LENGTH_FIELDS}
    plain = msgspec.structs.replace(probe, extra=extra, batch_size=1)
    tokenizer, wanted = tokenizer_of(probe.tokenizer), round(probe.input_lengths.mean)
    counts: dict[int, int] = {}
    force_length, failure = True, None

    async def count(words: int, force_length: bool) -> int | None:
        request = Request(prompt(words, probe.prefix_tokens, probe.name), 1, force_length)
        reply, timing = dialect.new_reply(request), Timing(time.monotonic())
        reply.streamed = probe.stream
        marked = {**headers, "X-Benchd": "calibration"}
        try:
            async with asyncio.timeout(probe.timeout):
                await target.send(dialect, dialect.encode(request), marked, reply, timing)
        except (TimeoutError, OutOfResources) as error:
            raise Failure(Outcome.TIMEOUT, "no reply to calibration") from error
        except Failure:
            if reply.input_tokens is None:  # a lone token may have no text; its count still holds
                raise
        return reply.input_tokens

    async def first_count(words: int) -> tuple[int | None, bool]:
        """Some servers refuse fields they do not know. One refusal alone may be chance."""
        for _ in range(2):
            try:
                return await count(words, True), True
            except Failure as refused:
                if refused.status not in REFUSED_FIELD:
                    raise
        return await count(words, False), False

    try:
        dialect = dialect_for(server, plain)
        while dialect.counts_input and (words := next_trial(wanted, counts)):
            if counts:
                tokens = await count(words, force_length)
            else:
                tokens, force_length = await first_count(words)
            if tokens is None:
                break
            counts[words] = tokens
    except Exception as error:
        failure = error if isinstance(error, Failure) else unforeseen(error)
    if tokenizer and not counts:
        while words := next_trial(wanted, counts):
            counts[words] = len(tokenizer.encode(prompt(words), special=True))
    return Calibration(fit(wanted, counts), force_length, failure)
