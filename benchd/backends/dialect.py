"""What a dialect is, and what it is told about the server."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from benchd.backends.reply import Reply, ReplyOptions
from benchd.backends.triton_model import ModelConfig
from benchd.config.probe import ProbeConfig
from benchd.config.target import Backend
from benchd.core.errors import UserError
from benchd.core.request import Attachment, Request


class Server(Struct, frozen=True):
    """What detection found."""

    backend: Backend
    model: str
    version: str = ""
    grpc: bool = False
    triton_model: ModelConfig | None = None
    listed: tuple[str, ...] = ()  # every name that it serves, where it says


class Dialect(Struct, frozen=True):
    path: str  # of the URL, or the gRPC method
    operation: Literal["chat", "text_completion"]
    encode: Callable[[Request], bytes]  # raises UserError for what the server cannot be sent
    new_reply: Callable[[Request, ReplyOptions], Reply]
    headers: Mapping[str, str] = {}
    counts_input: bool = True  # False where the server is known not to


def with_extra(fields: dict[str, Any], request: Request, probe: ProbeConfig) -> dict[str, Any]:
    """A row's fields win, and the probe's over those. A null takes a field away."""
    merged = {**fields, **request.extra, **probe.extra}
    if request.more_prompts or any(
        isinstance(v, dict) and v.keys() & {"raw", "npy"} for v in merged.values()
    ):
        raise UserError("batches and tensors are for Triton")
    return {name: value for name, value in merged.items() if value is not None}


def plain_prompt(request: Request, api: str) -> str | list[int]:
    if request.attachments:
        raise UserError(f"the {api} API takes no images or audio; set api to chat")
    return list(request.token_ids) or request.text


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{base64.b64encode(attachment.data).decode()}"
