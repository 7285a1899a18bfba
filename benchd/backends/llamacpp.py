"""llama.cpp's native /completion API."""

from typing import Any

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Dialect, Server, plain_prompt, with_extra
from benchd.backends.error_messages import stream_error
from benchd.backends.reply import Count, Reply
from benchd.config.probe import ProbeConfig
from benchd.core.request import Request


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    def encode(request: Request) -> bytes:
        fields = {
            "model": request.model or server.model,  # read only by a server that routes
            "prompt": plain_prompt(request, "native"),
            "n_predict": request.output_tokens,
            "stream": probe.stream,
            "ignore_eos": request.force_length or None,
        }
        return msgspec.json.encode(with_extra(fields, request, probe))

    return Dialect(
        "/completion", "text_completion", encode, lambda _, options: NativeReply(options)
    )


class _Timings(Struct, gc=False):
    cache_n: Count | None = None


class _Chunk(Struct, gc=False):
    content: str | None = None
    stop: bool = False
    stop_type: str | None = None
    tokens_predicted: Count | None = None
    tokens_evaluated: Count | None = None
    timings: _Timings | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class NativeReply(Reply):
    """Decodes the reply of llama.cpp's /completion."""

    def event(self, at: float, data: bytes) -> None:
        chunk = _decode(data)
        if chunk.error:
            raise stream_error(chunk.error)
        self.output(at, chunk.content, chunk.tokens_predicted)
        self.input_tokens = chunk.tokens_evaluated or self.input_tokens
        if chunk.stop:
            self.complete = self.done = True
            self.finish_reason = "length" if chunk.stop_type == "limit" else "stop"
            self.cached_tokens = chunk.timings.cache_n if chunk.timings else None
