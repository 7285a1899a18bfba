"""Finds which of a stream's tokens were timed, and whether the stream was buffered. No I/O.

TPOT (time per output token) is the time from the first output to the last, divided by the tokens
that were generated in that time. The server's running counts give that number. Without them it is
the reply's total, less the tokens that the clock did not see:

- Reasoning that the server counted but did not stream. If it streamed only a summary, or streamed
  reasoning that it did not count, the answer alone is timed.
- The end-of-sequence token, if it came after the last output.
- The tokens of the first output. That is one per chunk, unless there are more tokens than chunks
  and its share of the text says MANY_TOKENS times as many.

A server's parser holds back the tokens that wrap a tool call, and says nothing of how many they
were. So a stream with tool calls and no running counts has a TPOT only if it has at most
TOOL_TOKENS_PER_CHUNK tokens for each chunk.

The first output may be a *burst*: chunks that came under BURST_GAP apart, within 1 / BURST_RATIO of
the wait before them, and were followed by a pause. No model generates like that, so they had been
held back. Speculative decoding releases a few chunks at once. A burst is taken for a proxy's buffer
if it has BUFFER_CHUNKS chunks, fills most of a page of memory, or is the whole reply.
"""

import bisect

from msgspec import Struct

from benchd.backends.reply import Reply

FASTEST_LIKELY_TPOT = 0.001  # seconds per token
MANY_TOKENS, TOOL_TOKENS_PER_CHUNK = 1.75, 1.1
SUMMARY_TOKENS_PER_CHUNK = 2  # streamed reasoning with more tokens than this may be a summary

BURST_GAP, BURST_RATIO, PAUSE_RATIO = 0.0008, 30, 5
BUFFER_CHUNKS, BUFFER_BYTES = 9, 2500
LEAST_BUFFERED_TOKENS, LEAST_BUFFERED_CHARS = 4, 8
LEAST_BUFFERED_WAIT = 0.02


class Pace(Struct, frozen=True):
    """`tokens` were generated in `seconds`. A buffered stream shows neither."""

    seconds: float = 0.0
    tokens: float = 0.0
    buffered: bool = False
    has_spread_burst: bool = False  # the first output is a burst that took several reads

    @property
    def is_known(self) -> bool:
        return self.seconds > 0 and self.tokens >= 1


NO_PACE = Pace()


def pace_of(reply: Reply, sent: float, unread_seconds: float) -> Pace:
    """For a complete stream, whose first output may have waited `unread_seconds` in benchd."""
    times = reply.output_times
    if len(times) == 1 and (reply.output_tokens or 1) == 1:
        return NO_PACE
    wait = times[0] - sent
    burst = _first_burst(times, wait)
    hides_tokens = _hides_tool_tokens(reply)
    if hides_tokens and burst < BUFFER_CHUNKS:  # a call that comes whole met no proxy's buffer
        return NO_PACE
    held = _tokens_held_back(reply, burst)
    # A quick reply had no time to be held back in, and benchd's own delay makes a burst too.
    seconds = held * FASTEST_LIKELY_TPOT
    if unread_seconds < seconds / 2 and wait > max(seconds, LEAST_BUFFERED_WAIT):
        return Pace(buffered=True)
    start, tokens = _timed_tokens(reply, burst - 1)
    if hides_tokens:
        return NO_PACE
    return Pace(times[-1] - times[start], tokens, has_spread_burst=times[burst - 1] > times[0])


def _hides_tool_tokens(reply: Reply) -> bool:
    chunks = len(reply.output_times)
    if not reply.has_tool_calls or len(reply.running_counts) == chunks:
        return False
    if reply.tokens()[1] == "chunks":
        return True
    first, tokens = _countable_part(reply)
    return tokens - 1 > TOOL_TOKENS_PER_CHUNK * (chunks - first)  # less the end-of-sequence token


def _first_burst(times: list[float], wait: float) -> int:
    """How many chunks the first output has."""
    in_one_read = bisect.bisect_right(times, times[0])
    for count in range(bisect.bisect_right(times, times[0] + wait / BURST_RATIO), in_one_read, -1):
        length = times[count - 1] - times[0]
        if length > BURST_GAP * (count - 1):
            continue
        pause = max(PAUSE_RATIO * length, FASTEST_LIKELY_TPOT * count)
        if count == len(times) or times[count] - times[count - 1] > pause:
            return count
    return in_one_read


def _tokens_held_back(reply: Reply, burst: int) -> float:
    """About how many tokens a buffer released as the first output, or 0 if none did."""
    if burst == len(reply.output_times):
        tokens = max(_first_sequence_tokens(reply)[0] - _hidden_reasoning(reply), burst)
        # One short chunk with a large count follows reasoning that the server does not report.
        is_long = reply.output_chars[0] >= LEAST_BUFFERED_CHARS and tokens >= LEAST_BUFFERED_TOKENS
        return tokens if burst > 1 or is_long else 0
    fills_buffer = burst >= LEAST_BUFFERED_TOKENS and burst * reply.event_bytes >= BUFFER_BYTES
    return burst if burst >= BUFFER_CHUNKS or fills_buffer else 0


def _first_sequence_tokens(reply: Reply) -> tuple[float, float]:
    """Its tokens, and those of them that are reasoning. Sequences share them as they do chunks."""
    share = len(reply.output_times) / reply.chunks
    return share * (reply.tokens()[0] or 0), share * reply.reasoning_tokens


def _hidden_reasoning(reply: Reply) -> float:
    return 0.0 if reply.reasoning_chunks else _first_sequence_tokens(reply)[1]


def _timed_tokens(reply: Reply, start: int) -> tuple[int, float]:
    """The chunk at which the clock starts, which is `start` or later, and the tokens after it."""
    counts, chunks = reply.running_counts, len(reply.output_times)
    if len(counts) == chunks:
        return start, counts[-1] - counts[start]
    first, tokens = _countable_part(reply)
    start = max(start, first)
    if reply.stopped_after_output and tokens >= chunks - first + 1:
        tokens -= 1
    untimed: float = start - first + 1
    spare = tokens - (chunks - first)
    if spare > 0 and (chars := sum(reply.output_chars[first:])):
        by_text = tokens * sum(reply.output_chars[first : start + 1]) / chars
        if by_text >= MANY_TOKENS * untimed:
            untimed = min(by_text, untimed + spare)
    return start, tokens - untimed


def _countable_part(reply: Reply) -> tuple[int, float]:
    """The first chunk from which on the tokens are known, and their number."""
    chunks, thinking = len(reply.output_times), reply.reasoning_chunks
    tokens, reasoning = _first_sequence_tokens(reply)
    if not thinking:
        return 0, max(tokens - reasoning, chunks) if reasoning else tokens
    has_answer = chunks - thinking > 1
    if has_answer and reasoning > SUMMARY_TOKENS_PER_CHUNK * thinking:
        return thinking, max(tokens - reasoning, chunks - thinking)
    if tokens < chunks:  # the count leaves the reasoning out
        return (thinking, tokens) if has_answer else (0, chunks)
    return 0, tokens
