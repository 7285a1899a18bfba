"""The APIs that generate nothing: embeddings and rerank, in OpenAI's, Cohere's and TEI's forms.

A reply may have MAX_EVENT_BYTES, plus BYTES_PER_INPUT for each text, plus room to repeat the texts.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Dialect, Server, plain_prompt, with_extra
from benchd.backends.error_messages import stream_error
from benchd.backends.reply import Count, Reply, ReplyOptions
from benchd.backends.vector_json import Vector, VectorJson
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.json_limits import DECODE_ERRORS, OverLimit, check_json
from benchd.core.record import Outcome, TokenSource
from benchd.core.request import Request
from benchd.core.text import plural
from benchd.transport.failure import Failure
from benchd.transport.sse import MAX_EVENT_BYTES
from benchd.workload import synthetic
from benchd.workload.builder import QUERY_WORDS

BYTES_PER_INPUT = 256 << 10  # 8,192 dimensions at 32 bytes each
BYTES_PER_REPEATED_CHAR = 12  # the longest that JSON's escapes make one
_NUMBER_TYPES = {"float32": "f", "float16": "e"}  # vLLM's `embed_dtype`, in `struct`'s terms


def embeddings(server: Server, probe: ProbeConfig) -> Dialect:
    is_tei = server.backend == "tei"

    def encode(request: Request) -> bytes:
        inputs = _inputs(request, "embeddings")
        own: dict[str, Any] = {"model": request.model or server.model, "input": inputs}
        fields = _with_extra({"inputs": inputs} if is_tei else own, request, probe)
        _packing(fields)  # refuses an encoding that could not be checked
        return msgspec.json.encode(fields)

    def new_reply(request: Request, options: ReplyOptions) -> Reply:
        return EmbeddingsReply(request, options, {**request.extra, **probe.extra})

    return Dialect("/embed" if is_tei else "/v1/embeddings", "embeddings", encode, new_reply)


def rerank(server: Server, probe: ProbeConfig) -> Dialect:
    is_tei = server.backend == "tei"

    def encode(request: Request) -> bytes:
        if request.token_ids:
            raise UserError("the rerank API takes no token IDs; use a dataset of texts")
        texts = _inputs(request, "rerank")
        own: dict[str, Any] = {"model": request.model or server.model, "documents": texts}
        fields: dict[str, Any] = {"texts": texts} if is_tei else own
        # benchd's own requests have no query, and must count as many tokens as a probe's.
        fields["query"] = request.query or synthetic.fresh_text(QUERY_WORDS)
        return msgspec.json.encode(_with_extra(fields, request, probe))

    def new_reply(request: Request, options: ReplyOptions) -> Reply:
        return RerankReply(request, options, {} if is_tei else {**request.extra, **probe.extra})

    return Dialect("/rerank" if is_tei else "/v1/rerank", "rerank", encode, new_reply)


def _inputs(request: Request, api: str) -> list[str | list[int]]:
    if request.token_ids and request.more_prompts:
        raise UserError("token IDs cannot be sent in batches; remove batch_size")
    return [plain_prompt(request, api), *request.more_prompts]


def _with_extra(fields: dict[str, Any], request: Request, probe: ProbeConfig) -> dict[str, Any]:
    """The batch is in the fields already."""
    return with_extra(fields, replace(request, more_prompts=()), probe)


def _packing(fields: Mapping[str, Any]) -> str:
    """How the numbers of a vector in base64 are packed. Raises UserError."""
    encoding = fields.get("encoding_format") or "float"
    number = str(fields.get("embed_dtype") or "float32") if encoding == "base64" else "float32"
    if encoding not in ("float", "base64") or number not in _NUMBER_TYPES:
        raise UserError(
            "benchd checks only embeddings that are floats, or base64 of float32 or float16; "
            "change encoding_format or embed_dtype"
        )
    return (">" if fields.get("endianness") == "big" else "<") + _NUMBER_TYPES[number]


class _Entry(Struct):
    index: int | None = None
    embedding: list[int] | None = None  # a place in `VectorJson.vectors`
    relevance_score: Any = None
    score: Any = None  # TEI and SGLang


class _PromptDetails(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _MetaTokens(Struct):
    input_tokens: Count | None = None


class _Meta(Struct):
    tokens: _MetaTokens | None = None


class _Outline(Struct):
    id: Any = None
    data: list[_Entry] | None = None
    results: list[_Entry] | None = None
    usage: _Usage | None = None
    meta: _Meta | None = None  # LiteLLM's rerank has this in place of `usage`
    error: Any = None


_decode = msgspec.json.Decoder(_Outline | list[_Entry | list[int]], float_hook=float).decode


class PoolingReply(Reply):
    """A reply with one result for each text. Its contents are known only after `decode`.

    With `keep_events`, `results` has each text's vector or its one score, by the text's index.
    """

    noun = ""  # of one result

    def __init__(self, request: Request, options: ReplyOptions, fields: Mapping[str, Any]) -> None:
        super().__init__(replace(options, streamed=False))
        self.results: dict[int, Sequence[float]] = {}
        self._inputs = self._expected = 1 + len(request.more_prompts)
        chars = len(request.text) + sum(map(len, request.more_prompts))
        # The transport reads this too, in place of its own lower limit.
        self.max_bytes = (
            MAX_EVENT_BYTES + BYTES_PER_INPUT * self._inputs + BYTES_PER_REPEATED_CHAR * chars
        )
        self._body = VectorJson(_packing(fields), keep_values=options.keep_events)

    def feed(self, at: float, data: bytes) -> None:
        if self.status != 200:
            super().feed(at, data)
            return
        self._body.add(data)
        if self._body.size > self.max_bytes:
            limit = f"{self.max_bytes >> 20:,} MiB for {plural(self._inputs, 'text')}"
            raise Failure(Outcome.BAD_STREAM, f"the reply is over the limit of {limit}")

    def end(self, at: float) -> None:
        if self.status != 200:
            raise self.refused()
        if not self._body.size:
            raise Failure(Outcome.BAD_STREAM, "the reply is empty")
        self.first_event_at = at

    def decode(self) -> Iterator[None]:
        try:
            yield from self._body.reduce()
            check_json(self._body.outline)
            entries = self._entries(_decode(self._body.outline))
        except OverLimit as error:
            raise Failure(Outcome.BAD_STREAM, f"the reply {error}") from None
        except DECODE_ERRORS as error:
            problem = f"the reply is not a list of {self.noun}s: {error}"
            raise Failure(Outcome.BAD_STREAM, problem) from None
        assert self.first_event_at is not None
        self.output_times.append(self.first_event_at)
        self.output_chars.append(0)
        self.complete = True
        if len(entries) != self._expected:
            found = plural(len(entries), self.noun)
            raise _wrong(f"expected {plural(self._expected, self.noun)}, but got {found}")
        by_index = {n if each.index is None else each.index: each for n, each in enumerate(entries)}
        if len(by_index) < len(entries):
            raise _wrong(f"two {self.noun}s have the same index")
        if not all(0 <= index < self._inputs for index in by_index):
            raise _wrong(f"a {self.noun}'s index is not that of any text")
        self.results = self._checked(by_index)

    def discard_body(self) -> None:
        self._body = VectorJson()

    def _entries(self, outline: _Outline | list[_Entry | list[int]]) -> list[_Entry]:
        if isinstance(outline, list):  # TEI counts the tokens in a header
            counted = self.headers.get(b"x-compute-tokens", b"")
            self.input_tokens = int(counted) if counted.isdigit() and len(counted) < 10 else None
            return [_Entry(embedding=each) if isinstance(each, list) else each for each in outline]
        if outline.error:
            raise stream_error(outline.error)
        self.response_id = str(outline.id or "")
        if usage := outline.usage:
            self.input_tokens = usage.prompt_tokens or usage.total_tokens or None
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        elif outline.meta and outline.meta.tokens:
            self.input_tokens = outline.meta.tokens.input_tokens or None
        if outline.results is None and outline.data is None:
            raise msgspec.DecodeError("it has neither data nor results")
        return outline.results or outline.data or []

    def _checked(self, entries: dict[int, _Entry]) -> dict[int, Sequence[float]]:
        """The values of each entry. Raises a Failure if any is wrong."""
        raise NotImplementedError

    def tokens(self) -> tuple[int | None, TokenSource | None]:
        return 0, self.token_source


class EmbeddingsReply(PoolingReply):
    """Checks that each text has one vector of finite numbers, and that all have one length."""

    noun = "vector"

    def _checked(self, entries: dict[int, _Entry]) -> dict[int, Sequence[float]]:
        vectors = {index: self._vector(entry) for index, entry in entries.items()}
        for index, vector in vectors.items():
            if vector.problem:
                raise _wrong(f"the vector at index {index} {vector.problem}")
        lengths = {vector.length for vector in vectors.values()}
        if len(lengths) > 1:
            raise _wrong(f"the vectors have from {min(lengths):,} to {max(lengths):,} dimensions")
        return {index: vector.values for index, vector in vectors.items()}

    def _vector(self, entry: _Entry) -> Vector:
        return self._body.vectors[entry.embedding[0]] if entry.embedding else Vector(0, "is empty")


class RerankReply(PoolingReply):
    """Checks that each text has one finite score, or each of the best `top_n`."""

    noun = "score"

    def __init__(self, request: Request, options: ReplyOptions, fields: Mapping[str, Any]) -> None:
        super().__init__(request, options, {})
        if isinstance(best := fields.get("top_n"), int) and best > 0:
            self._expected = min(best, self._inputs)

    def _checked(self, entries: dict[int, _Entry]) -> dict[int, Sequence[float]]:
        scores: dict[int, Sequence[float]] = {}
        for index, entry in entries.items():
            score = entry.score if entry.relevance_score is None else entry.relevance_score
            if type(score) not in (int, float) or not abs(score) <= sys.float_info.max:
                raise _wrong(f"the score at index {index} is not a finite number")
            scores[index] = (score,)
        return scores


def _wrong(problem: str) -> Failure:
    return Failure(Outcome.WRONG_OUTPUT, problem)
