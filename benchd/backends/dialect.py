"""What a dialect is, and what it is told about the server."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from benchd.backends.reply import Reply
from benchd.backends.triton_model import ModelConfig
from benchd.config.schema import Backend
from benchd.record import Request


class Server(Struct, frozen=True):
    """What detection found."""

    backend: Backend
    model: str
    version: str = ""
    grpc: bool = False
    triton_model: ModelConfig | None = None


class Dialect(Struct, frozen=True):
    path: str  # of the URL, or the gRPC method
    operation: Literal["chat", "text_completion"]
    encode: Callable[[Request], bytes]
    new_reply: Callable[[Request], Reply]
    headers: Mapping[str, str] = {}
    counts_input: bool = True  # False where the server is known not to


def with_extra(fields: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """The probe's own fields win, and a null among them takes a field away."""
    return {name: value for name, value in {**fields, **extra}.items() if value is not None}
