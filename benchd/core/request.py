"""What is sent to a server, independent of its API."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

# What each of these costs a server, in characters of a prompt. Decoding is far slower than prefill.
_TEMPLATE_CHARS, _CHARS_PER_TOKEN, _ATTACHMENT_CHARS, _OUTPUT_CHARS = 100, 4, 4000, 400

_Part = TypeVar("_Part")

POOLING_APIS = ("embeddings", "rerank")  # these generate nothing
FEW_TOKENS = 16  # the least output that OpenAI's Responses API can be asked for
NEW_LIMIT_FIELD = "max_completion_tokens"  # the only name for `max_tokens` that some models take


class Adaptation(Struct, frozen=True):
    """How requests must differ from benchd's usual ones, for one server to accept them."""

    without: frozenset[str] = frozenset()  # optional fields to leave out
    renames_limit: bool = False  # `max_tokens` is sent as NEW_LIMIT_FIELD
    least_tokens: int = 0  # asked for by a request for fewer, and for fewer than FEW_TOKENS


AS_IT_IS = Adaptation()


class Placement(Struct, frozen=True):
    """Where an attachment stood in a recorded request, and how closely it is to be looked at."""

    message: int | None = None  # counted from the end; None for the request's `attachments_at`
    after_text: bool = False
    detail: str | None = None


class Attachment(Struct, frozen=True):
    """An image or an audio clip that is sent with a prompt."""

    media_type: str
    data: bytes
    placement: Placement = Placement()


class ToolCall(Struct, frozen=True):
    """A model's call of one of the request's tools."""

    name: str
    arguments: str  # JSON, as the model wrote it
    id: str = ""


class Message(Struct, frozen=True):
    """One message of a chat. Its role is system, user, assistant or tool."""

    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()  # an assistant's
    tool_call_id: str | None = None  # the call that a tool's message is the result of
    name: str | None = None
    attachments: tuple[Attachment, ...] = ()
    is_developers: bool = False  # a system message that was recorded with the role `developer`

    @property
    def openai_role(self) -> str:
        return "developer" if self.is_developers else self.role

    def in_order(self, text: list[_Part], part: Callable[[Attachment], _Part]) -> list[_Part]:
        """The parts of its content: its text, with the attachments before and after it."""
        before = [part(each) for each in self.attachments if not each.placement.after_text]
        after = [part(each) for each in self.attachments if each.placement.after_text]
        return [*before, *text, *after]

    @property
    def text(self) -> str:
        """With its tool calls written out, for whatever knows only text."""
        calls = (f"{call.name}({call.arguments})" for call in self.tool_calls)
        return "\n".join(filter(None, [self.content, *calls])) if self.tool_calls else self.content


class Request(Struct, frozen=True):
    """One request to a model. A dialect encodes it for a server's API."""

    prompt: str  # empty if the history ends with the result of a tool call
    output_tokens: int
    force_length: bool = True  # whether the server must generate all of `output_tokens`
    history: tuple[Message, ...] = ()  # the messages before the prompt
    token_ids: tuple[int, ...] = ()  # in place of a prompt
    more_prompts: tuple[str, ...] = ()  # the rest of a batch
    attachments: tuple[Attachment, ...] = ()
    model: str | None = None  # a model or adapter to use in place of the target's
    extra: Mapping[str, Any] = {}
    adaptation: Adaptation = AS_IT_IS
    least_input_tokens: int = 0  # a server that counts fewer has cut the prompt short
    attachments_at: int = -1  # which of the `messages` has those without a place of their own
    query: str = ""  # what a rerank request scores its prompts against
    constrained: bool = False  # a schema or a required tool call decides where the answer ends

    @property
    def messages(self) -> list[Message]:
        """The history and the prompt, with the attachments in their place."""
        messages = list(self.history)
        if self.prompt or not messages:
            messages.append(Message("user", self.prompt))
        # In a conversation's later turns, the history has them already.
        if self.attachments and not any(message.attachments for message in messages):
            for each in self.attachments:
                at = each.placement.message or self.attachments_at
                messages[at] = replace(messages[at], attachments=(*messages[at].attachments, each))
        return messages

    @property
    def text(self) -> str:
        """The history and the prompt as one string, for an API that has no messages."""
        return "\n".join([*(message.text for message in self.history), self.prompt])

    def with_opening(self, words: str, after_system: bool = False) -> "Request":
        """With those words at the start of its first message, or of the user's first."""
        for place, message in enumerate(self.history):
            if message.role == "user" or not after_system:
                opened = replace(message, content=words + message.content)
                history = (*self.history[:place], opened, *self.history[place + 1 :])
                return replace(self, history=history)
        more_prompts = tuple(words + prompt for prompt in self.more_prompts)
        return replace(self, prompt=words + self.prompt, more_prompts=more_prompts)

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
    parent_id: str | None = None  # the span of its conversation
