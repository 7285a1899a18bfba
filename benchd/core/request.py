"""What is sent to a server, independent of its API."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

# What each of these costs a server, in characters of a prompt. Decoding is far slower than prefill.
_TEMPLATE_CHARS, _CHARS_PER_TOKEN, _ATTACHMENT_CHARS, _OUTPUT_CHARS = 100, 4, 4000, 400


class Message(Struct, frozen=True):
    """One turn of a chat."""

    role: str
    content: str


class Attachment(Struct, frozen=True):
    """An image or an audio clip that is sent with a prompt."""

    media_type: str
    data: bytes


class Request(Struct, frozen=True):
    """One generation request. A dialect encodes it for a server's API."""

    prompt: str
    output_tokens: int
    force_length: bool = True  # whether the server must generate all of `output_tokens`
    history: tuple[Message, ...] = ()  # the messages before the prompt
    token_ids: tuple[int, ...] = ()  # in place of a prompt
    more_prompts: tuple[str, ...] = ()  # the rest of a batch
    attachments: tuple[Attachment, ...] = ()
    model: str | None = None  # a model or adapter to use in place of the target's
    extra: Mapping[str, Any] = {}
    ask_for_usage: bool = True  # False for a server that refuses to report counts in a stream
    least_input_tokens: int = 0  # a server that counts fewer has cut the prompt short

    @property
    def text(self) -> str:
        """The history and the prompt as one string, for an API that has no messages."""
        return "\n".join([*(message.content for message in self.history), self.prompt])

    def size(self, streamed: bool) -> float:
        """Roughly the work before its first output arrives, in characters of a prompt."""
        chars = sum(map(len, (self.prompt, *self.more_prompts)))
        chars += sum(len(message.content) for message in self.history)
        chars += _CHARS_PER_TOKEN * len(self.token_ids) + _ATTACHMENT_CHARS * len(self.attachments)
        return _TEMPLATE_CHARS + chars + (0 if streamed else _OUTPUT_CHARS * self.output_tokens)


class TokenChoice(Struct, frozen=True):
    """One token of an answer, and the probability of each of the most likely tokens there."""

    token: str
    likely: dict[str, float]


class Trace(Struct, frozen=True):
    """The hexadecimal trace and span IDs of a request that is sampled for tracing."""

    trace_id: str
    span_id: str
