"""Triton's text models over HTTP, and the decoding that gRPC shares."""

from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Dialect, Server
from benchd.backends.reply import Count, Reply, error_text, stream_error
from benchd.backends.triton_model import ModelConfig, check_usable, inputs_for
from benchd.config.schema import ProbeConfig
from benchd.record import Request
from benchd.wire.failure import Failure, error_in_stream


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    model = server.triton_model
    assert model is not None
    check_usable(model, probe.extra)
    counts_input = "return_num_input_tokens" in model.input_types
    if server.grpc:
        from benchd.backends import triton_grpc

        return triton_grpc.dialect(server.model, model, probe.extra, counts_input)

    def encode(request: Request) -> bytes:
        inputs = inputs_for(model, request, probe.extra).items()
        return msgspec.json.encode({k: v[0] if len(v) == 1 else v for k, v in inputs})

    return Dialect(
        f"/v2/models/{quote(server.model, safe='')}/generate_stream",
        "text_completion",
        encode,
        lambda request: HttpReply(model, request),
        counts_input=counts_input,
    )


class TritonReply(Reply):
    """Counts only new text: a model may echo the prompt, or repeat all that it has said."""

    def __init__(self, model: ModelConfig, request: Request) -> None:
        super().__init__()
        self._prompt = request.prompt
        self._previous = ""
        self._accumulates = model.accumulates
        self._may_accumulate = True

    def response(
        self, at: float, text: str, tokens: int | None, input_tokens: int | None, reason: str | None
    ) -> None:
        so_far = None if tokens is None else (self.output_tokens or 0) + tokens
        self.output(at, self._is_new(text.removeprefix(self._prompt)), so_far)
        self.input_tokens = input_tokens or self.input_tokens
        if reason == "None":  # the vLLM backend's word for "not yet"
            self.complete = False
        elif reason:
            self.finish(reason)

    def _is_new(self, text: str) -> bool:
        if not text or not self._may_accumulate:
            return bool(text)
        previous, self._previous = self._previous, text
        if text == previous:
            return not self._accumulates  # otherwise it is the same token again
        if previous:
            self._accumulates = self._may_accumulate = text.startswith(previous)
        return True


class _Response(Struct, gc=False):
    # An output of one element is a scalar, and otherwise has one element a beam.
    text_output: str | list[str] = ""
    num_input_tokens: Count | list[Count] | None = None
    num_output_tokens: Count | list[Count] | None = None
    finish_reason: str | list[str] | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Response).decode


class HttpReply(TritonReply):
    def event(self, at: float, data: bytes) -> None:
        response = _decode(data)
        if response.error:
            raise stream_error(response.error)
        self.complete = True  # there is no last word: the body's own end is the only sign
        self.response(
            at,
            _first(response.text_output) or "",
            _first(response.num_output_tokens),
            _first(response.num_input_tokens),
            _first(response.finish_reason),
        )

    def refused(self) -> Failure:
        # A model's own failure, a crash included, is a 400 too, but its body is an event.
        if self.status == 400 and self.before_events.startswith(b"data:"):
            return error_in_stream(error_text(bytes(self.before_events)))
        return super().refused()


def _first(value: Any) -> Any:
    return next(iter(value), None) if isinstance(value, list) else value
