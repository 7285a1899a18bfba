"""Asks two servers a fixed set of prompts under greedy decoding, or to embed or score them."""

import asyncio
import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from benchd.backends.logprobs import greedy_fields, logprob_fields, token_choices
from benchd.backends.pooling import PoolingReply
from benchd.backends.reply import Reply
from benchd.core.request import Request
from benchd.experiment.paired.side import Side
from benchd.load.negotiation import REFUSED_FIELD
from benchd.results.paired.answers import (
    Answer,
    Answers,
    PromptAnswers,
    compare_answers,
    has_logprobs,
)
from benchd.results.paired.pairs import Both
from benchd.transport.failure import Failure

PURPOSE = "answers"
BATCH = 4
ENOUGH_WITH_LOGPROBS = 12  # prompts; text alone shows less, so it takes them all
ANSWER_TOKENS = 16
ATTEMPTS = 2
OTHER_DOCUMENTS = 3  # that a reranker scores beside the query itself
# Open questions, since a model that is sure of its answer hides a change in its weights.
PROMPTS = (
    "Describe a harbour at dawn in one sentence.",
    "Give me an unusual name for a bakery, and say why.",
    "Write a Python function that merges two sorted lists.",
    "What is 37 times 48? Think aloud.",
    "Continue this story: The lift stopped between two floors, and",
    "Explique en une phrase pourquoi le ciel est bleu.",
    "List three uses for an empty glass jar.",
    "Which is the better pet, a goat or a crow?",
    "Write a short poem about a slow computer.",
    "How would you explain inflation to a child?",
    "Return a JSON object that describes an imaginary planet.",
    "What should I cook tonight with rice and two eggs?",
    "Suggest a title for a book about bridges.",
    "Why do some trees lose their leaves?",
    "Write the first line of a letter of complaint.",
    "Invent a rule for a new board game.",
    "What makes a good map?",
    "Nenne einen Grund, früh aufzustehen.",
    "Write an SQL query that finds duplicate rows.",
    "Tell me something surprising about salt.",
    "Give advice to someone who has lost their keys.",
    "Compare a violin with a trumpet.",
    "Plan a walk for a rainy afternoon.",
    "What might a lighthouse keeper write in a diary?",
)


class _Asker:
    """Asks one server, with log-probabilities unless it refuses them."""

    def __init__(self, side: Side) -> None:
        # Sampling fields that the workload sets must not undo the greedy decoding.
        greedy = dict.fromkeys(side.probe.extra.keys() & {"temperature", "n"})
        greedy |= greedy_fields(side.server) if side.probe.generates else {"top_n": None}
        self._side, self._plain = side, side.client_with(greedy)
        self._client = side.client_with(greedy | logprob_fields(side.server, side.probe))

    async def ask(self, prompt: str, model: str | None) -> Answer:
        """Raises a Failure whose message names the server."""
        request = Request(prompt, ANSWER_TOKENS, force_length=False, model=model)
        if self._side.probe.api == "rerank":  # one score alone may be near zero
            request = replace(request, query=prompt, more_prompts=PROMPTS[:OTHER_DOCUMENTS])
        call = replace(self._side.call(request, PURPOSE), keep_text=True, keep_events=True)
        for _ in range(ATTEMPTS):
            response = await self._client.send(call)
            if (failure := response.real_failure) is None:
                return _answer_in(response.reply)
            if failure.status in REFUSED_FIELD or failure.status == 500:
                self._client = self._plain
        record = response.record
        raise Failure(record.outcome, f"the {self._side.name} server failed: {record.error}")


def _answer_in(reply: Reply) -> Answer:
    if isinstance(reply, PoolingReply):
        values = [value for _, result in sorted(reply.results.items()) for value in result]
        return Answer(" ".join(f"{value:.6g}" for value in values), values=values)
    text = "".join([*reply.other_texts, *(reply.texts or ())])
    return Answer(text or " ".join(map(str, reply.token_ids)), token_choices(reply.events or ()))


async def check_answers(sides: Both[Side], seconds: float) -> Answers:
    """Takes at most that long, and then judges the answers that it has."""
    old, new = _Asker(sides.old), _Asker(sides.new)
    models: Sequence[str | None] = list(sides.old.probe.models) or [None]
    questions = list(zip(PROMPTS, itertools.cycle(models), strict=False))
    answers: list[PromptAnswers] = []
    cut_short = "the time for them ran out; raise --duration"
    try:
        async with asyncio.timeout(seconds):
            for start in range(0, len(questions), BATCH):
                answers += await _ask_batch(old, new, questions[start : start + BATCH])
                if len(answers) >= ENOUGH_WITH_LOGPROBS and has_logprobs(answers):
                    break
    except TimeoutError:
        for side in sides:
            await side.drain()
    except Failure as failure:
        cut_short = failure.message

    def hide_secrets(text: str) -> str:
        return sides.old.target.endpoint.without_secrets(
            sides.new.target.endpoint.without_secrets(text)
        )

    return compare_answers(answers, cut_short, hide_secrets)


async def _ask_batch(
    old: _Asker, new: _Asker, questions: Sequence[tuple[str, str | None]]
) -> list[PromptAnswers]:
    first = [await old.ask(*question) for question in questions]
    # Together, because a batch changes a server's rounding even if it has the prompts cached.
    again = await asyncio.gather(*(old.ask(*each) for each in questions), return_exceptions=True)
    answers = []
    for question, one, other in zip(questions, first, again, strict=True):
        # A server that refuses several requests at once can still be asked for one.
        repeated = other if isinstance(other, Answer) else await old.ask(*question)
        answers.append(PromptAnswers(question[0], one, repeated, await new.ask(*question)))
    return answers
