"""Carries a conversation from one request to the next, and decides how it ends. No I/O."""

import os
import re
from collections import ChainMap

from msgspec.structs import replace

from benchd.config.probe_sections import Cancel
from benchd.core.events import ConversationEnding
from benchd.core.record import Outcome
from benchd.core.request import Trace
from benchd.load.client import Call, Response
from benchd.transport.failure import Failure
from benchd.workload.conversation import Conversation, Exchange, LaterTurn

# What vLLM, llama.cpp, SGLang, TGI, TensorRT-LLM, OpenAI and Anthropic say of too long a prompt.
_CONTEXT_IS_FULL = re.compile(
    r"context[ _](size|length|window|limit)|(prompt|input) is too long|max_new_tokens` must be"
    r"|longer than the maximum model length|exceeds? (the )?maximum input length|max_num_tokens",
    re.IGNORECASE,
)


class Turns:
    """The calls of one conversation. They share a session, and a trace if the first has one."""

    def __init__(
        self, first: Call, later_turns: tuple[LaterTurn, ...], session_header: str | None
    ) -> None:
        self._conversation = Conversation(first.request, later_turns)
        self._first, self._session_header = first, session_header
        self.session = self._conversation.session
        self.trace = first.trace  # its span is the conversation's, and the parent of each turn's
        self.ending: ConversationEnding | None = None

    @property
    def turn(self) -> int:
        return self._conversation.turn

    @property
    def pause(self) -> float:
        """The seconds between the last answer and the current turn."""
        return self._conversation.pause

    def call(self, planned: float | None = None, cancel: Cancel | None = None) -> Call:
        """For the current turn."""
        first, conversation, trace = self._first, self._conversation, self.trace
        session = {self._session_header: self.session} if self._session_header else {}
        # Not a copy of the headers, which a rotated secret changes in place.
        return replace(
            first,
            request=conversation.request,
            headers=ChainMap(session, first.headers),  # type: ignore[arg-type]
            cancel=cancel,
            planned=planned,
            keep_text=first.keep_text or not conversation.is_last_turn,
            trace=trace and Trace(trace.trace_id, os.urandom(8).hex(), trace.span_id),
            body=first.body if conversation.turn == 1 else None,
            session=self.session,
            turn=conversation.turn,
        )

    def excused(self, response: Response, context_tokens: int | None) -> Response:
        """A later turn that met the end of the context is no failure: it counts as cancelled."""
        lost_history = response.record.truncated and self._conversation.has_real_counts
        if self.turn == 1 or not (lost_history or _met_end_of_context(response, context_tokens)):
            return response
        self.ending = "context_full"
        record = replace(
            response.record,
            outcome=Outcome.CANCELLED,
            tpot_seconds=None,
            good=False,
            truncated=False,
            status=None,
            error=None,
        )
        return replace(response, record=record, failure=Failure(Outcome.CANCELLED, ""))

    def follow(self, response: Response, context_tokens: int | None) -> None:
        """Moves to the next turn, or sets `ending`."""
        record, reply = response.record, response.reply
        if self.ending:
            return
        if record.outcome is not Outcome.OK:
            self.ending = "failed" if record.outcome.failed else "cancelled"
        elif self._conversation.is_last_turn:
            self.ending = "completed"
        else:
            counted = reply.input_tokens if reply.token_source == "server" else None
            text = "".join(reply.texts or ())
            exchange = Exchange(text, reply.tool_calls(), counted, record.output_tokens)
            if not self._conversation.advance(exchange, context_tokens):
                self.ending = "context_full"


def _met_end_of_context(response: Response, context_tokens: int | None) -> bool:
    record, failure = response.record, response.failure
    if failure and failure.outcome is not Outcome.WRONG_OUTPUT:
        # Triton and the streams of some servers report it as their own error.
        is_refusal = failure.outcome in (Outcome.REJECTED, Outcome.SERVER_ERROR)
        return is_refusal and bool(_CONTEXT_IS_FULL.search(failure.message))
    tokens = (record.input_tokens or 0) + (record.output_tokens or 0)
    stopped_early = (record.output_tokens or 0) < response.reply.asked_tokens
    return bool(context_tokens and stopped_early and tokens >= context_tokens)
