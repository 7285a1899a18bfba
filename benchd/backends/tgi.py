"""Text Generation Inference's own /generate_stream and /generate. It cannot force a length."""

from typing import Any

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Dialect, Server, data_url, with_extra
from benchd.backends.error_messages import stream_error
from benchd.backends.reply import Count, Reply
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.request import Request


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    def encode(request: Request) -> bytes:
        if request.token_ids or any(
            not a.media_type.startswith("image") for a in request.attachments
        ):
            raise UserError("TGI takes neither token IDs nor audio; send text or images")
        adapter = None if request.model == server.model else request.model
        defaults = {"max_new_tokens": request.output_tokens, "details": True, "adapter_id": adapter}
        parameters = with_extra(defaults, request, probe)
        # TGI rejects OpenAI's ways to ask for greedy decoding, which is TGI's default anyway.
        for name, refused in (("temperature", 0), ("top_p", 1)):
            if parameters.get(name) == refused:
                del parameters[name]
        if isinstance(parameters.get("stop"), str):
            parameters["stop"] = [parameters["stop"]]
        images = "".join(f"![]({data_url(image)})" for image in request.attachments)
        return msgspec.json.encode({"inputs": images + request.text, "parameters": parameters})

    path = "/generate_stream" if probe.stream else "/generate"
    return Dialect(path, "text_completion", encode, lambda _, options: TgiReply(options))


class _Token(Struct, gc=False):
    id: int = 0
    text: str = ""
    special: bool = False


class _Details(Struct, gc=False):
    finish_reason: str
    generated_tokens: Count | None = None
    input_length: Count | None = None
    tokens: list[_Token] = []  # when it is not streamed


class _Event(Struct, gc=False):
    token: _Token | None = None
    generated_text: str | None = None
    details: _Details | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class TgiReply(Reply):
    """Decodes the reply of TGI's /generate_stream or /generate."""

    def event(self, at: float, data: bytes) -> None:
        event = _decode(data)
        if event.error:
            raise stream_error(event.error)
        token, details = event.token, event.details
        if token:  # one event is one token, whether or not it has text
            self.output(at, "" if token.special else token.text, (self.output_tokens or 0) + 1)
        else:
            self.output(at, event.generated_text)
        if self.texts is not None:
            tokens = [token] if token else details.tokens if details else []
            self.output_ids([each.id for each in tokens])
        if details:
            self.input_tokens = details.input_length
            self.output_tokens = details.generated_tokens or self.output_tokens
            self.finish("length" if details.finish_reason == "length" else "stop")
        if details or event.generated_text is not None:
            self.complete = self.done = True
