"""Sizes a probe's prompts, with one-token requests that are not recorded."""

import asyncio
import time
from collections.abc import Mapping

from msgspec import Struct

from benchd.backends.dialect import Dialect
from benchd.config.schema import ProbeConfig
from benchd.load.target import Target
from benchd.record import Outcome, Request
from benchd.wire.failure import Failure, OutOfResources, unforeseen
from benchd.wire.timing import Timing
from benchd.workload.calibration import fit, next_trial
from benchd.workload.synthetic import Prompts


class Calibration(Struct, frozen=True):
    prompts: Prompts
    force_length: bool = True
    failure: Failure | None = None


async def calibrate(
    target: Target, dialect: Dialect, probe: ProbeConfig, headers: Mapping[str, str], timeout: float
) -> Calibration:
    """Never raises: with no count from the server, a word is taken for a token."""
    counts: dict[int, int] = {}
    force_length, failure = True, None

    async def count(words: int, force_length: bool) -> int | None:
        request = Request(Prompts(words, probe.prefix_tokens, probe.name).next(), 1, force_length)
        reply, timing = dialect.new_reply(request), Timing(time.monotonic())
        marked = {**headers, "X-Benchd": "calibration"}
        try:
            async with asyncio.timeout(timeout):
                await target.send(dialect, dialect.encode(request), marked, reply, timing)
        except (TimeoutError, OutOfResources) as error:
            raise Failure(Outcome.TIMEOUT, "no reply to calibration") from error
        except Failure:
            if reply.input_tokens is None:  # a lone token may have no text; its count still holds
                raise
        return reply.input_tokens

    try:
        while dialect.counts_input and (words := next_trial(probe.input_tokens, counts)):
            try:
                tokens = await count(words, force_length)
            except Failure as refused:
                if counts or refused.status not in (400, 422):
                    raise
                # Some servers refuse a field that they do not know, such as ignore_eos.
                tokens, force_length = await count(words, False), False
            if tokens is None:
                break
            counts[words] = tokens
    except Exception as error:
        failure = error if isinstance(error, Failure) else unforeseen(error)
    best = fit(probe.input_tokens, counts)
    prefix_words = round(probe.prefix_tokens / best.tokens_per_word)
    return Calibration(Prompts(best.words, prefix_words, probe.name), force_length, failure)
