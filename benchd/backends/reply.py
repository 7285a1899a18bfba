"""What a reply contained and when it arrived, in terms that all dialects share. No I/O.

A chunk is an event that carries output, and may hold several tokens. A reply may have several
sequences (choices, beams or the items of a batch). Only the first sequence is timed.

Tokens are counted by the server if it reports them, otherwise by a tokenizer, and otherwise each
chunk counts as one. load/pace.py works out which of them were timed.

A server that never stops must not exhaust memory. Each limit is a spare amount, for a server that
overruns, plus an amount per requested token:

- Chunks, and events of any kind: SPARE_CHUNKS plus CHUNKS_PER_TOKEN, the latter per sequence.
- Output that is kept: SPARE_CHARS plus CHARS_PER_TOKEN, the latter per sequence. A token ID counts
  as one character.
- A reply that arrives in one piece: MAX_EVENT_BYTES plus BODY_BYTES_PER_TOKEN.

There may be at most MAX_SEQUENCES sequences, and only MAX_ERROR_BODY bytes of an error are read.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from benchd.backends.error_messages import MAX_ERROR_BODY, not_a_stream, status_error
from benchd.core.json_limits import ALWAYS_SAFE_BYTES, DECODE_ERRORS, OverLimit, check_json
from benchd.core.record import Outcome, TokenSource
from benchd.core.request import Request, ToolCall
from benchd.core.text import plural
from benchd.transport.deferral import Deferral
from benchd.transport.failure import Failure, error_in_stream
from benchd.transport.http import check_not_redirected
from benchd.transport.sse import MAX_EVENT_BYTES, EventParser
from benchd.workload.tokenizer import Tokenizer

MAX_COUNT = 1_000_000_000
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
MAX_SEQUENCES = 4096
MOST_FRAMING_BYTES = 48  # that SSE, HTTP and TLS add to an event
MANY_EVENTS = 6  # from here on, decoding them together is quicker
SPARE_CHUNKS, CHUNKS_PER_TOKEN = 10_000, 8
SPARE_CHARS, CHARS_PER_TOKEN = 1 << 20, 64
BODY_BYTES_PER_TOKEN = 8 << 10


class ReplyOptions(msgspec.Struct, frozen=True):
    """What a reply's decoder must know about the request."""

    asked_tokens: int = 0
    streamed: bool = True
    cancel_at_tokens: int = 0  # 0 is never
    keep_text: bool = False
    keep_events: bool = False
    keep_id: bool = True  # whether the response's ID is worth the cost of decoding it
    deferral: Deferral | None = None


DEFAULT_REPLY_OPTIONS = ReplyOptions()


class _ToolCallParts(msgspec.Struct):
    name: str = ""
    id: str = ""
    arguments: list[str] = []


class Reply:
    """The decoder and the contents of one reply.

    Each dialect has a subclass that implements `event`. That method reports output by calling
    `output`, and sets the token counts and the other fields of the reply.
    """

    # Python looks up attributes more slowly once an object's dictionary has over 30 of them.
    __slots__ = (
        "_body_bytes",
        "_chunk_limit",
        "_event_count",
        "_kept_chars",
        "_other_chunks",
        "_output_count",
        "_parser",
        "_tool_calls",
        "asked_tokens",
        "bytes_after_output",
        "cached_tokens",
        "cancel_at_tokens",
        "complete",
        "deferral",
        "done",
        "echoed",
        "events",
        "finish_reason",
        "first_event_at",
        "has_tool_calls",
        "headers",
        "input_tokens",
        "other_texts",
        "output_chars",
        "output_times",
        "output_tokens",
        "raw_body",
        "reasoning_chunks",
        "reasoning_tokens",
        "response_id",
        "running_counts",
        "status",
        "stopped_after_output",
        "streamed",
        "texts",
        "token_ids",
        "token_source",
    )

    always_events = False  # whether even a reply that is not streamed comes as an event
    is_json = True
    max_bytes = 0  # of the whole reply, where that may be over the transport's usual limit

    def __init__(self, options: ReplyOptions = DEFAULT_REPLY_OPTIONS) -> None:
        self.asked_tokens, self.streamed = options.asked_tokens, options.streamed
        self.cancel_at_tokens, self.deferral = options.cancel_at_tokens, options.deferral
        self.events: list[bytes] | None = [] if options.keep_events else None  # as they came
        self.texts: list[str] | None = [] if options.keep_text else None  # of the first sequence
        # What the decoder has found in the reply so far.
        self.status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.first_event_at: float | None = None
        self.output_times: list[float] = []  # of the first sequence
        self.output_chars: list[int] = []  # for each of those chunks
        self.running_counts: list[int] = []  # the server's, for each chunk that came with one
        self.bytes_after_output = 0  # at most, in the events since the last of those chunks
        self.reasoning_chunks = 0  # how many of those chunks came before the answer
        self.reasoning_tokens = 0  # how many of the output tokens the server says were reasoning
        self.stopped_after_output = False  # an end-of-sequence token followed the last chunk
        self.has_tool_calls = False  # known even if the output is not kept
        self.other_texts: list[str] = []  # reasoning, and the other sequences
        self.token_ids: list[int] = []
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.token_source: TokenSource = "server"
        self.cached_tokens: int | None = None
        self.finish_reason: str | None = None
        self.response_id: str | None = None
        self.echoed = False  # the server repeated the prompt in its output
        self.complete = False  # the server said that generation ended
        self.done = False  # the server said that no more events follow
        self.raw_body = bytearray()  # up to the first event: an error, or an unstreamed reply
        self._other_chunks: dict[int, int] = {}  # chunk counts, by sequence
        self._tool_calls: dict[int, _ToolCallParts] = {}
        self._event_count = self._output_count = self._kept_chars = self._body_bytes = 0
        self._chunk_limit = SPARE_CHUNKS  # recomputed only when it is reached
        self._parser = EventParser()

    def tokens_left(self) -> int | None:
        """How many of the tokens that were asked for are still to come, if that can be told."""
        counts, chunks = self.running_counts, len(self.output_times)
        if counts and len(counts) == chunks:
            return self.asked_tokens - counts[-1]
        # Without counts, TPOT may need the time at which the reasoning ended.
        return None if self.reasoning_chunks else self.asked_tokens - chunks

    def event(self, at: float, data: bytes) -> None:
        """Decodes one event, which arrived at the monotonic time `at`."""
        raise NotImplementedError

    def plain_output(self, events: Sequence[bytes]) -> tuple[list[str], list[int]] | None:
        """The texts and any running counts of events that hold nothing else, or else None.

        A dialect may implement this for speed. It changes nothing in the reply.
        """
        return None

    def output(
        self,
        at: float,
        text: object,
        tokens_so_far: int | None = None,
        sequence: int = 0,
        is_answer: bool = True,
    ) -> None:
        """Notes a chunk, with the server's running count of tokens if it gave one.

        A `text` that is true but no string is a part of a tool call.
        """
        times = self.output_times
        self._output_count += 1
        if self._output_count > self._chunk_limit:
            self._check_chunks(self._output_count)
        if self.texts is not None and text and isinstance(text, str):
            self._count_kept(len(text))
            (self.texts if is_answer and not sequence else self.other_texts).append(text)
        if sequence:
            if sequence not in self._other_chunks and self.sequences == MAX_SEQUENCES:
                raise _over_limit(f"{MAX_SEQUENCES:,} sequences")
            self._other_chunks[sequence] = self._other_chunks.get(sequence, 0) + bool(text)
            return
        # A token may have no text, such as half a character.
        if text or (times and tokens_so_far and 0 < (self.output_tokens or 0) < tokens_so_far):
            times.append(at)
            self.bytes_after_output = 0
            if isinstance(text, str):
                self.output_chars.append(len(text))
            else:
                self.output_chars.append(0)
                self.has_tool_calls |= bool(text)
            if tokens_so_far:
                self.running_counts.append(tokens_so_far)
        if tokens_so_far:
            self.output_tokens = tokens_so_far
        if self.cancel_at_tokens and (tokens_so_far or len(times)) >= self.cancel_at_tokens:
            raise Failure(Outcome.CANCELLED, "")

    def output_reasoning(self, at: float, text: object) -> None:
        """Notes a chunk of the first sequence's reasoning."""
        if text and self.reasoning_chunks == len(self.output_times):
            self.reasoning_chunks += 1
        self.output(at, text, is_answer=False)

    def output_whole(self, at: float, answer: str, reasoning: str, other: str) -> None:
        """Notes all of the output as one chunk. `other` is any text of tool calls or refusals."""
        if self.texts is not None:
            self._count_kept(len(answer) + len(reasoning))
            self.texts.append(answer)
            self.other_texts.append(reasoning)
        if chars := len(answer) + len(reasoning) + len(other):
            self.output_times.append(at)
            self.output_chars.append(chars)

    def output_ids(self, ids: list[int]) -> None:
        """Keeps token IDs of the first sequence, if the output is being kept."""
        if self.texts is not None:
            self._count_kept(len(ids))
            self.token_ids += ids

    def output_tool_call(
        self, index: int, name: str | None, arguments: str | None, call_id: str | None
    ) -> None:
        """Keeps a piece of a tool call of the first sequence, if the output is being kept."""
        if self.texts is None:
            return
        self._count_kept(sum(len(part or " ") for part in (name, arguments, call_id)))
        parts = self._tool_calls.setdefault(index, _ToolCallParts())
        parts.name, parts.id = parts.name or name or "", parts.id or call_id or ""
        parts.arguments.append(arguments or "")

    def tool_calls(self) -> tuple[ToolCall, ...]:
        """A tool without parameters may be called with no text for its arguments."""
        return tuple(
            ToolCall(parts.name, "".join(parts.arguments) or "{}", parts.id)
            for parts in self._tool_calls.values()
        )

    def _count_kept(self, chars: int) -> None:
        self._kept_chars += chars
        if self._kept_chars > (
            limit := SPARE_CHARS + CHARS_PER_TOKEN * self.asked_tokens * self.sequences
        ):
            raise _over_limit(f"{limit:,} characters of output", self.asked_tokens)

    def _check_chunks(self, count: int) -> None:
        self._chunk_limit = SPARE_CHUNKS + CHUNKS_PER_TOKEN * self.asked_tokens * self.sequences
        if count > self._chunk_limit:
            raise _over_limit(f"{self._chunk_limit:,} chunks", self.asked_tokens)

    def _check_bytes(self, size: int) -> None:
        if size > (limit := MAX_EVENT_BYTES + BODY_BYTES_PER_TOKEN * self.asked_tokens):
            raise _over_limit(f"{limit >> 10:,} KiB in one piece", self.asked_tokens)

    @property
    def sequences(self) -> int:
        return 1 + len(self._other_chunks)

    @property
    def chunks(self) -> int:
        return len(self.output_times) + sum(self._other_chunks.values())

    @property
    def event_bytes(self) -> float:
        """The mean size of an event in an HTTP body."""
        return self._body_bytes / (self._event_count or 1)

    def head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers
        check_not_redirected(status, headers)

    def feed(self, at: float, data: bytes) -> None:
        """Takes the next bytes of an HTTP body."""
        self._body_bytes += len(data)
        if self.first_event_at is None:
            if self.status == 200 and not (self.streamed or self.always_events):
                self.raw_body += data
                self._check_bytes(len(self.raw_body))
                return
            self.raw_body += data[: MAX_ERROR_BODY - len(self.raw_body)]
            if self.status != 200:
                if len(self.raw_body) == MAX_ERROR_BODY:
                    raise self.refused()
                return
        if events := self._parser.feed(data):
            self.messages(at, events)

    def message(self, at: float, data: bytes) -> None:
        """Takes one whole event: the data of a server-sent one, or a gRPC message."""
        self.messages(at, (data,))

    def messages(self, at: float, events: Sequence[bytes]) -> None:
        """Takes the events of one read."""
        if self.done:
            return
        if self.first_event_at is None:
            self.first_event_at = at
        self._event_count += len(events)
        if self._event_count > self._chunk_limit:
            self._check_chunks(self._event_count)
        kept = self.events
        try:
            # The last is decoded in full, for whatever else a server repeats in every event.
            if len(events) >= MANY_EVENTS and kept is None and self._took_plain(at, events[:-1]):
                events = events[-1:]
            for data in events:
                self.bytes_after_output += (size := len(data)) + MOST_FRAMING_BYTES
                if size > ALWAYS_SAFE_BYTES:
                    self._check_large(data)
                if kept is not None:
                    self._count_kept(size)
                    kept.append(data)
                self.event(at, data)
                if self.done:
                    return
        except OverLimit as error:
            raise Failure(Outcome.BAD_STREAM, f"an event {error}") from None
        except DECODE_ERRORS as error:
            raise Failure(Outcome.BAD_STREAM, f"an event is malformed: {error}") from None

    def _check_large(self, event: bytes) -> None:
        self._check_bytes(len(event))
        if self.is_json:
            check_json(event)

    def _took_plain(self, at: float, events: Sequence[bytes]) -> bool:
        """Does at once what `output` does for each, if all are plain. A deferred stream's are."""
        if not self.output_times or self.cancel_at_tokens:
            return False
        if max(map(len, events)) > ALWAYS_SAFE_BYTES:
            try:
                for event in events:
                    self._check_large(event)
            except (OverLimit, Failure):
                return False  # so that the events before it count
        if (plain := self.plain_output(events)) is None:
            return False
        texts, counts = plain
        chars = list(map(len, texts))
        self._output_count += len(texts)
        if self._output_count > self._chunk_limit:
            self._check_chunks(self._output_count)
        if self.texts is not None:
            self._count_kept(sum(chars))
            self.texts += texts
        self.output_times += [at] * len(texts)
        self.output_chars += chars
        self.bytes_after_output = 0
        if counts:
            self.running_counts += counts
            self.output_tokens = counts[-1]
        return True

    def end(self, at: float) -> None:
        """Called once the transport has ended in good order. Raises unless the reply is whole."""
        if self.status not in (None, 200):
            raise self.refused()
        if self.raw_body and not (self.streamed or self.always_events):
            self.message(at, bytes(self.raw_body))
        if events := self._parser.finish():
            self.messages(at, events)
        if self.first_event_at is None:
            raise not_a_stream(bytes(self.raw_body))
        if not self.output_times and self.finish_reason == "length":
            limit = plural(self.asked_tokens, "token")
            problem = (
                f"the limit of {limit} ended the answer before any output; raise output_tokens"
            )
            raise Failure(Outcome.BAD_STREAM, problem)
        if not self.output_times:
            raise Failure(Outcome.BAD_STREAM, "the stream held no generated output")
        if not self.complete:
            raise Failure(
                Outcome.BAD_STREAM, "the stream ended before the server had finished generating"
            )

    def decode(self) -> Iterable[None]:
        """Called after `end`. Does the decoding that was put off, and yields between its steps."""
        return ()

    def discard_body(self) -> None:
        """Frees a large body at once. A failure's traceback may keep the reply for a long time."""

    def finish(self, reason: str) -> None:
        self.finish_reason, self.complete = reason, True
        if reason in ("abort", "error"):
            raise error_in_stream(f"the server ended the request with finish_reason {reason}")

    def refused(self) -> Failure:
        """The failure for a reply with an error status."""
        return status_error(self.status or 0, self.headers, bytes(self.raw_body), self.streamed)

    def count_with(self, tokenizer: Tokenizer, request: Request) -> None:
        """Fills in the token counts, and the text, that the server left out of a complete reply."""
        text = "".join(self.texts or ())
        if self.token_ids and not text:
            self.texts = [text := tokenizer.decode(self.token_ids)]
        if not self.output_tokens:
            calls = (call.name + call.arguments for call in self.tool_calls())
            parts = text, "".join(self.other_texts), *calls
            self.output_tokens = sum(len(tokenizer.encode(part)) for part in parts)
            self.token_source = "tokenizer"
        if self.input_tokens is None:
            prompts = (request.text, *request.more_prompts)
            query = len(tokenizer.encode(request.query)) if request.query else 0
            self.input_tokens = len(request.token_ids) or sum(
                query + len(tokenizer.encode(prompt, special=True)) for prompt in prompts
            )

    def tokens(self) -> tuple[int | None, TokenSource | None]:
        """The number of output tokens, and what counted them."""
        if self.output_tokens:
            return self.output_tokens, self.token_source
        # A whole reply is one chunk, which says nothing of its length.
        return (self.chunks, "chunks") if self.streamed or not self.chunks else (None, None)


def _over_limit(limit: str, asked: int | None = None) -> Failure:
    reason = f" for the {asked:,} tokens asked" if asked else ""
    return Failure(Outcome.BAD_STREAM, f"the reply is over the limit of {limit}{reason}")
