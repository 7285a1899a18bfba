"""What a stream said and when, in terms that all dialects share. No I/O."""

from typing import Annotated, Any, NamedTuple

import msgspec

from benchd.core.json_limits import DECODE_ERRORS, SURELY_WITHIN, OverLimit, check_json
from benchd.core.record import Outcome, TokenSource
from benchd.core.request import Request
from benchd.transport.failure import Failure, error_in_stream, refusal, retry_after
from benchd.transport.http import check_not_redirected
from benchd.transport.sse import MAX_EVENT_BYTES, EventParser
from benchd.workload.tokenizer import Tokenizer

Count = Annotated[int, msgspec.Meta(ge=0, le=1_000_000_000)]
MAX_ERROR_BODY = 64 << 10
MAX_SEQUENCES = 4096
# Each limit is a spare amount, for a server that overruns, and more for each token asked.
SPARE_CHUNKS, CHUNKS_A_TOKEN = 10_000, 8
SPARE_CHARS, CHARS_A_TOKEN = 1 << 20, 64  # of kept output, where a token ID counts as one
BODY_BYTES_A_TOKEN = 8 << 10  # beyond an event's limit, for a reply that comes in one piece
FASTEST_LIKELY_PACE = 0.001
NOT_A_STREAM = "the reply is not a stream of events; check the URL's port and path"
_HINTS = {
    **dict.fromkeys((401, 403), "; check the token or password"),
    **dict.fromkeys((404, 405), "; check the URL's path, the API and the model"),
}


class ReplyOptions(NamedTuple):
    """What a reply's decoder must know about the request."""

    asked_tokens: int = 0
    streamed: bool = True
    cancel_at_tokens: int = 0  # 0 is never
    keep_text: bool = False


DEFAULT_REPLY_OPTIONS = ReplyOptions()


class Reply:
    """A dialect supplies `event`, which reports what it finds through `output` and the fields."""

    always_events = False  # whether even a reply that is not streamed comes as an event
    is_json = True

    def __init__(self, options: ReplyOptions = DEFAULT_REPLY_OPTIONS) -> None:
        self.asked_tokens, self.streamed, self.cancel_at_tokens, keep_text = options
        self.texts: list[str] | None = [] if keep_text else None  # the first sequence's answer
        # Found in the reply
        self.status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.first_event_at: float | None = None
        self.output_times: list[float] = []  # of the first sequence
        self.first_chunk_tokens = 1
        self.other_texts: list[str] = []  # reasoning, and the other sequences
        self.token_ids: list[int] = []
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.token_source: TokenSource = "server"
        self.cached_tokens: int | None = None
        self.finish_reason: str | None = None
        self.response_id: str | None = None
        self.echoed = False
        self.complete = False  # the server said that generation ended
        self.done = False  # and that nothing more follows
        self.before_events = bytearray()
        self._other_chunks: dict[int, int] = {}  # by sequence
        self._events = self._outputs = self._kept = 0
        self._most_chunks = SPARE_CHUNKS  # as last worked out
        self._parser = EventParser()

    def seconds_left(self) -> float | None:
        if not self.output_times:
            return None
        if self.cancel_at_tokens:
            return 0.0
        pace = self.tpot() or FASTEST_LIKELY_PACE
        return max(0, self.asked_tokens - (self.tokens()[0] or 0) / self.sequences) * pace

    def event(self, at: float, data: bytes) -> None:
        raise NotImplementedError

    def output(
        self,
        at: float,
        text: object,
        tokens_so_far: int | None = None,
        sequence: int = 0,
        is_answer: bool = True,
    ) -> None:
        """Notes a chunk, with the server's running count of tokens if it gave one."""
        times = self.output_times
        self._outputs += 1
        if self._outputs > self._most_chunks:
            self._check_chunks(self._outputs)
        if text and self.texts is not None and isinstance(text, str):
            self._keep(len(text))
            (self.texts if is_answer and not sequence else self.other_texts).append(text)
        if sequence:
            if sequence not in self._other_chunks and self.sequences == MAX_SEQUENCES:
                raise _over(f"{MAX_SEQUENCES:,} sequences")
            self._other_chunks[sequence] = self._other_chunks.get(sequence, 0) + bool(text)
            return
        if text:
            if not times and tokens_so_far:
                self.first_chunk_tokens = tokens_so_far
            times.append(at)
        elif times and tokens_so_far and 0 < (self.output_tokens or 0) < tokens_so_far:
            times.append(at)  # a token with no text, such as half a character
        if tokens_so_far:
            self.output_tokens = tokens_so_far
        if self.cancel_at_tokens and (tokens_so_far or len(times)) >= self.cancel_at_tokens:
            raise Failure(Outcome.CANCELLED, "")

    def output_ids(self, ids: list[int]) -> None:
        """Of the first sequence."""
        if self.texts is not None:
            self._keep(len(ids))
            self.token_ids += ids

    def _keep(self, chars: int) -> None:
        self._kept += chars
        if self._kept > (most := SPARE_CHARS + CHARS_A_TOKEN * self.asked_tokens * self.sequences):
            raise _over(f"{most:,} characters of output", self.asked_tokens)

    def _check_chunks(self, count: int) -> None:
        self._most_chunks = SPARE_CHUNKS + CHUNKS_A_TOKEN * self.asked_tokens * self.sequences
        if count > self._most_chunks:
            raise _over(f"{self._most_chunks:,} chunks", self.asked_tokens)

    def _check_bytes(self, size: int) -> None:
        if size > (most := MAX_EVENT_BYTES + BODY_BYTES_A_TOKEN * self.asked_tokens):
            raise _over(f"{most >> 10:,} KiB in one piece", self.asked_tokens)

    @property
    def sequences(self) -> int:
        return 1 + len(self._other_chunks)

    @property
    def chunks(self) -> int:
        return len(self.output_times) + sum(self._other_chunks.values())

    def head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers
        check_not_redirected(status, headers)

    def feed(self, at: float, data: bytes) -> None:
        """Takes the next bytes of an HTTP body."""
        if self.first_event_at is None:
            if self.status == 200 and not (self.streamed or self.always_events):
                self.before_events += data
                self._check_bytes(len(self.before_events))
                return
            self.before_events += data[: MAX_ERROR_BODY - len(self.before_events)]
            if self.status != 200:
                if len(self.before_events) == MAX_ERROR_BODY:
                    raise self.refused()
                return
        for event in self._parser.feed(data):
            self.message(at, event)

    def message(self, at: float, data: bytes) -> None:
        """Takes one whole event: the data of a server-sent one, or a gRPC message."""
        if self.done:
            return
        if self.first_event_at is None:
            self.first_event_at = at
        self._events += 1
        if self._events > self._most_chunks:
            self._check_chunks(self._events)
        try:
            if len(data) > SURELY_WITHIN:
                self._check_bytes(len(data))
                if self.is_json:
                    check_json(data)
            self.event(at, data)
        except OverLimit as error:
            raise Failure(Outcome.BAD_STREAM, f"an event {error}") from None
        except DECODE_ERRORS as error:
            raise Failure(Outcome.BAD_STREAM, f"an event is malformed: {error}") from None

    def end(self, at: float) -> None:
        """Called once the transport has ended in good order. Raises unless the reply is whole."""
        if self.status not in (None, 200):
            raise self.refused()
        if self.before_events and not (self.streamed or self.always_events):
            self.message(at, bytes(self.before_events))
        for event in self._parser.finish():
            self.message(at, event)
        if self.first_event_at is None:
            raise _not_a_stream(bytes(self.before_events))
        if not self.output_times:
            raise Failure(Outcome.BAD_STREAM, "the stream held no generated output")
        if not self.complete:
            raise Failure(Outcome.BAD_STREAM, "the stream ended before generation did")

    def finish(self, reason: str) -> None:
        self.finish_reason, self.complete = reason, True
        if reason in ("abort", "error"):
            raise error_in_stream(f"the server ended the request with finish_reason {reason}")

    def refused(self) -> Failure:
        """The failure for a reply with an error status."""
        status = self.status or 0
        words = f"HTTP {status}: {error_text(bytes(self.before_events))}".rstrip(":. ")
        return refusal(status, words + _HINTS.get(status, ""), retry_after(self.headers))

    def count_with(self, tokenizer: Tokenizer, request: Request) -> None:
        """Fills in the token counts, and the text, that the server left out of a complete reply."""
        text = "".join(self.texts or ())
        if self.token_ids and not text:
            self.texts = [text := tokenizer.decode(self.token_ids)]
        if not self.output_tokens:
            parts = text, "".join(self.other_texts)
            self.output_tokens = sum(len(tokenizer.encode(part)) for part in parts)
            self.token_source = "tokenizer"
        if self.input_tokens is None:
            prompts = (request.text, *request.more_prompts)
            self.input_tokens = len(request.token_ids) or sum(
                len(tokenizer.encode(prompt, special=True)) for prompt in prompts
            )

    def tokens(self) -> tuple[int | None, TokenSource | None]:
        if self.output_tokens:
            return self.output_tokens, self.token_source
        # A whole reply is one chunk, which says nothing of its length.
        return (self.chunks, "chunks") if self.streamed or not self.chunks else (None, None)

    def tpot(self, less: float = 0.0) -> float | None:
        times, (tokens, source) = self.output_times, self.tokens()
        # Each sequence has its own pace, and the first stands for all.
        own = len(times) if source == "chunks" else (tokens or 0) * len(times) / (self.chunks or 1)
        later_tokens = own - self.first_chunk_tokens
        # Chunks that all came at one moment say no more about the pace than one chunk does.
        if len(times) < 2 or later_tokens < 1 or times[-1] <= times[0]:
            return None
        return (times[-1] - times[0] - less) / later_tokens


def _over(limit: str, asked: int | None = None) -> Failure:
    reason = f" for the {asked:,} tokens asked" if asked else ""
    return Failure(Outcome.BAD_STREAM, f"the reply is over the limit of {limit}{reason}")


def stream_error(error: Any) -> Failure:
    """The failure for the `error` member of an event, whatever its shape."""
    return error_in_stream(_words(error), error.get("code") if isinstance(error, dict) else None)


def error_text(body: bytes) -> str:
    """The server's own words in the body of an error reply."""
    text = body[:MAX_ERROR_BODY].strip().removeprefix(b"data:")
    try:
        return _words(msgspec.json.decode(text))
    except DECODE_ERRORS:
        return "an HTML page" if text.startswith(b"<") else text.decode(errors="replace")


def _words(error: Any) -> str:
    while isinstance(error, dict):
        inner = error.get("error") or error.get("message") or error.get("detail")
        if not inner:
            break
        error = inner
    return error if isinstance(error, str) else msgspec.json.encode(error).decode()


def _not_a_stream(body: bytes) -> Failure:
    try:
        if error := msgspec.json.decode(body, type=dict[str, Any]).get("error"):
            return stream_error(error)
    except DECODE_ERRORS:
        pass
    if not body.strip():
        return Failure(Outcome.BAD_STREAM, "the reply is empty")
    return Failure(Outcome.BAD_STREAM, NOT_A_STREAM)
