"""What is sent to a server, independent of its API."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct


class Message(Struct, frozen=True):
    role: str
    content: str


class Attachment(Struct, frozen=True):
    media_type: str
    data: bytes


class Request(Struct, frozen=True):
    prompt: str
    output_tokens: int
    force_length: bool = True
    history: tuple[Message, ...] = ()  # the messages before the prompt
    token_ids: tuple[int, ...] = ()  # in place of a prompt
    more_prompts: tuple[str, ...] = ()  # the rest of a batch
    attachments: tuple[Attachment, ...] = ()
    model: str | None = None  # or adapter, in place of the target's own
    extra: Mapping[str, Any] = {}

    @property
    def text(self) -> str:
        """For an API that has no messages."""
        return "\n".join([*(message.content for message in self.history), self.prompt])


class Trace(Struct, frozen=True):
    """The hexadecimal IDs of a sampled request."""

    trace_id: str
    span_id: str
