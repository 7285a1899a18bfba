"""Sends the diagnostic requests that tell overhead, prefill and decode apart on two servers."""

import random
from typing import NamedTuple

from benchd.core.request import Request
from benchd.experiment.paired.rounds import in_random_order
from benchd.experiment.paired.side import Side
from benchd.load.client import Response
from benchd.load.diagnostics import PURPOSE
from benchd.results.paired.pairs import Both
from benchd.results.paired.parts import PartTimes
from benchd.workload import synthetic
from benchd.workload.matched import for_side

LEAST_EXTRA_WORDS = 16
MOST_DECODED_TOKENS = 16


class RequestSize(NamedTuple):
    """The tokens of a typical request of the workload."""

    input_tokens: int
    output_tokens: int


async def sample_parts(
    sides: Both[Side], size: RequestSize, rng: random.Random
) -> Both[PartTimes] | None:
    """One sample of both servers, or None if a request failed or could not be timed."""
    probe, fit = sides.old.probe, sides.old.calibration.fit
    prefix_words = round(probe.prefix_tokens / fit.tokens_per_word)
    prefixed_words = prefix_words + synthetic.UNIQUE_WORDS
    long_words = max(fit.words_for(size.input_tokens) - 1, prefixed_words + LEAST_EXTRA_WORDS)
    # A batch's time is explained with whole batches, since much of it may be a cost per text.
    batch = 1 if probe.generates else probe.batch_size
    # The minimal prompt has no prefix. On a server that does not cache it, the two prompts would
    # take nearly as long as each other, and the line through them would be mostly noise.
    minimal_texts, prefixed_texts, long_texts = (
        [synthetic.prompt(words, prefix_words, probe.name) for _ in range(batch)]
        for words in (synthetic.UNIQUE_WORDS, prefixed_words, long_words)
    )
    decoded = (
        1 if probe.stream or not probe.generates else min(size.output_tokens, MOST_DECODED_TOKENS)
    )

    async def send(texts: list[str], tokens: int) -> Both[Response]:
        both = Request(texts[0], tokens, more_prompts=tuple(texts[1:]))

        async def send_to(number: int) -> Response:
            side, request = sides[number], for_side(both, number)
            return await side.client_with({}).send(side.call(request, PURPOSE))

        return await in_random_order(sides, rng, send_to)

    cacheable = probe.prefix_tokens if probe.generates else 0

    def times(minimal: Response, more: Response, long: Response) -> PartTimes:
        fewer, uncached = _uncached(minimal, 0), _uncached(long, cacheable)
        least_extra = batch * (long_words - prefixed_words) * fit.tokens_per_word
        extra = max(uncached - fewer, least_extra)
        more_tokens = max((more.record.output_tokens or decoded) - 1, 1)
        return PartTimes(
            first_token=_seconds(long),
            prefill=(_seconds(long) - _seconds(minimal)) / extra * max(uncached, extra),
            decode=(_seconds(more) - _seconds(minimal)) / more_tokens * (size.output_tokens - 1),
        )

    await send(minimal_texts, 1)  # so that it is cached
    minimal = await send(minimal_texts, 1)
    more = await send(minimal_texts, decoded) if decoded > 1 else minimal
    if cacheable:
        await send(prefixed_texts, 1)  # the minimal prompt may have displaced the prefix
    long = await send(long_texts, 1)
    if any(each.real_failure or not _seconds(each) for each in (*minimal, *more, *long)):
        return None
    return Both(*map(times, minimal, more, long))


def _uncached(response: Response, prefix_tokens: int) -> int:
    """It is 0 or less for a server that does not count its input."""
    cached = response.reply.cached_tokens
    return (response.reply.input_tokens or 0) - (prefix_tokens if cached is None else cached)


def _seconds(response: Response) -> float:
    return response.record.duration_seconds or 0.0
