"""Makes a request of a row, or of nothing for a synthetic prompt.

Unless the probe sets `repeat` or expects certain words in the answer, a dataset's prompt starts
with UNIQUE_WORDS random words, so that the server's prefix cache cannot answer it. They come after
the probe's own system prompt and, with `warm_system`, after the row's. Rows of a trace share
prefixes as recorded, but only within one pass.
"""

import functools
import os
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from benchd.config.distributions import Lengths
from benchd.config.probe import MAX_TURNS, NATURAL_OUTPUT_TOKENS, ProbeConfig
from benchd.config.probe_sections import Expect
from benchd.core.constraints import is_constrained
from benchd.core.errors import UserError
from benchd.core.request import Attachment, Message, Request
from benchd.workload import media, synthetic
from benchd.workload.calibration import PromptFit
from benchd.workload.conversation import LaterTurn
from benchd.workload.lengths import (
    BYTES_PER_TOKEN,
    KEPT_WORD_SHARE,
    counted_tokens,
    least_synthetic_tokens,
    least_tokens,
)
from benchd.workload.passes import PlannedRow
from benchd.workload.rows import DatasetRow, DatasetTurn, Unusable
from benchd.workload.synthetic import UNIQUE_WORDS
from benchd.workload.tokenizer import Tokenizer

FIRST_PLAIN_TOKEN_ID = 300  # the 256 IDs from here are ordinary tokens in every vocabulary
LONG_PROMPT_TOKENS = 16_000  # from here on, a prompt takes over 0.1 ms to build
QUERY_WORDS = 12  # of a rerank request


class Content(NamedTuple):
    """What a row becomes: a request, what its answer must be, and the turns that follow it."""

    request: Request
    expect: Expect
    later_turns: tuple[LaterTurn, ...] = ()


def _within_limit(extra: Mapping[str, Any], output_tokens: int) -> Mapping[str, Any]:
    """Servers refuse a row's `min_tokens` if the probe has put the limit below it."""
    least = extra.get("min_tokens")
    if isinstance(least, int) and least > output_tokens:
        return {**extra, "min_tokens": output_tokens}
    return extra


class RequestBuilder:
    """Builds the requests of one probe, whose system prompt is already read."""

    def __init__(self, probe: ProbeConfig, tokenizer: Tokenizer | None) -> None:
        self._probe, self._tokenizer = probe, tokenizer
        self._turn_counts, self._is_constrained = probe.turn_counts, is_constrained(probe.extra)
        self._system = (probe.system and probe.system.text) or ""
        self._least_system_tokens = least_tokens([Message("system", self._system)])
        self._input_lengths, self._output_lengths = probe.input_lengths, probe.output_lengths
        kinds = {"image": probe.images, "audio": probe.audio}
        self._media = [
            media.Attachments(config, kind, self.rng) for kind, config in kinds.items() if config
        ]

    @functools.cached_property
    def rng(self) -> random.Random:
        """Made when it is first needed: it takes 2.9 kB, and most probes never draw from it."""
        return random.Random(self._probe.seed)

    def _draw(self, lengths: Lengths) -> int:
        return round(lengths.mean) if lengths.kind == "fixed" else lengths.draw(self.rng)

    @property
    def is_costly(self) -> bool:
        """Whether building a request may take long enough to delay it."""
        text_tokens = (len(self._probe.prompt or "") + len(self._system)) / BYTES_PER_TOKEN
        longest = max(text_tokens, 2 * self._input_lengths.mean) * self._probe.batch_size
        return (
            bool(self._probe.dataset or self._media or self._tokenizer)
            or longest > LONG_PROMPT_TOKENS
        )

    @property
    def is_uniform(self) -> bool:
        """Whether its requests differ in nothing but a short synthetic prompt of one length."""
        probe = self._probe
        varies = probe.prompt or probe.models or probe.prefix_tokens or probe.converses
        return (
            not (varies or self.is_costly or probe.batch_size > 1 or probe.api == "rerank")
            and self._input_lengths.kind == self._output_lengths.kind == "fixed"
        )

    def content(self, planned: PlannedRow, fit: PromptFit) -> Content:
        row, probe = planned.row, self._probe
        expect = probe.expect
        if row.expect:
            expect = replace(
                expect, text=row.expect.text, token_ids=row.expect.token_ids, length=False
            )
        is_bound = (
            is_constrained({**row.extra, **probe.extra}) if row.extra else self._is_constrained
        )
        ends_by_itself = is_bound or expect.ends_by_itself
        first, *others = self._batch(planned, fit, expect)
        models = (
            self.rng.choices(list(probe.models), list(probe.models.values()))
            if probe.models
            else [None]
        )
        output_tokens = self._output_tokens(row, ends_by_itself)
        request = replace(
            first,
            output_tokens=output_tokens,
            force_length=row.force_length and not ends_by_itself,
            more_prompts=tuple(other.text for other in others),
            attachments=self._attachments(row) if row.has_media or self._media else (),
            attachments_at=row.attachments_at,
            model=models[0],
            extra=_within_limit(row.extra, output_tokens),
            query=self._query(row) if probe.api == "rerank" else "",
            constrained=is_bound,
        )
        if others and not probe.generates:  # the server counts the tokens of the whole batch
            least = sum(each.least_input_tokens for each in (first, *others))
            request = replace(request, least_input_tokens=least)
        later_turns = self._later_turns(row, fit, ends_by_itself) if probe.converses else ()
        return Content(self._with_system(request) if self._system else request, expect, later_turns)

    def _batch(self, planned: PlannedRow, fit: PromptFit, expect: Expect) -> list[Request]:
        row = planned.row
        if row.query:  # which comes before each document, and so has the unique words
            return [Request(text, 0) for text in row.inputs]
        if row.inputs:
            rows = [DatasetRow(prompt=text) for text in row.inputs]
        elif planned.others:
            rows = [row, *planned.others]
        else:
            return [self._prompt(planned, fit, expect) for _ in range(self._probe.batch_size)]
        return [self._prompt(PlannedRow(each, planned.salt), fit, expect) for each in rows]

    def _query(self, row: DatasetRow) -> str:
        if not row.query:
            return synthetic.fresh_text(QUERY_WORDS)
        opening = "" if self._probe.repeat else synthetic.fresh_text(UNIQUE_WORDS) + "\n"
        return opening + row.query

    def _prompt(self, planned: PlannedRow, fit: PromptFit, expect: Expect) -> Request:
        """A request with only the history, the prompt or the token IDs for a row."""
        row = planned.row
        if row.input_tokens or not (row.prompt or row.token_ids or row.history):
            text = self._synthetic_prompt(planned, fit)
            least = least_synthetic_tokens(text)
            return Request(text, 0, history=row.history, least_input_tokens=least)
        request = Request(row.prompt, 0, history=row.history, token_ids=row.token_ids)
        if not (self._probe.repeat or expect.needs_exact_prompt):
            request = self._made_unique(request)
        least = round(KEPT_WORD_SHARE * len(request.token_ids)) or least_tokens(request.messages)
        return replace(request, least_input_tokens=least)

    def _synthetic_prompt(self, planned: PlannedRow, fit: PromptFit) -> str:
        row, probe = planned.row, self._probe
        words = fit.words_for(row.input_tokens or self._draw(self._input_lengths))
        if row.blocks or probe.repeat:
            block_words = row.block_tokens / fit.tokens_per_word if row.blocks else words
            blocks = row.blocks or [hash((row.at or 0, words))]  # None's varies by process
            return synthetic.prompt_of_blocks(words, blocks, block_words, planned.salt)
        group = self.rng.randrange(probe.prefix_groups) if probe.prefix_groups > 1 else 0
        prefix_words = round(probe.prefix_tokens / fit.tokens_per_word)
        return synthetic.prompt(
            words, prefix_words, f"{probe.name}\n{group}" if group else probe.name
        )

    def _made_unique(self, request: Request) -> Request:
        if request.token_ids:
            unique_ids = [FIRST_PLAIN_TOKEN_ID + byte for byte in os.urandom(UNIQUE_WORDS)]
            return Request("", 0, token_ids=(*unique_ids, *request.token_ids))
        opening = synthetic.fresh_text(UNIQUE_WORDS) + "\n"
        return request.with_opening(opening, after_system=self._probe.warm_system)

    def _with_system(self, request: Request) -> Request:
        """Many chat templates take only one system message, so a row's own is appended to it."""
        if request.token_ids:
            raise UserError("a system prompt cannot be put before token IDs; remove system")
        least = request.least_input_tokens + self._least_system_tokens
        if request.history and request.history[0].role == "system":
            return replace(request.with_opening(self._system + "\n\n"), least_input_tokens=least)
        history = (Message("system", self._system), *request.history)
        return replace(request, history=history, least_input_tokens=least)

    def _later_turns(
        self, row: DatasetRow, fit: PromptFit, ends_by_itself: bool
    ) -> tuple[LaterTurn, ...]:
        probe, counts = self._probe, self._turn_counts
        most = min(self._draw(counts) if counts else MAX_TURNS, MAX_TURNS) - 1
        if probe.dataset:
            turns = row.later_turns[:most]
        elif probe.prompt:
            turns = (DatasetTurn(messages=(Message("user", probe.prompt),)),) * most
        else:
            lengths = (self._draw(self._input_lengths) for _ in range(most))
            turns = tuple(DatasetTurn(input_tokens=n - probe.prefix_tokens) for n in lengths)
        return tuple(
            LaterTurn(
                self._output_tokens(turn, ends_by_itself),
                turn.delay / (probe.speed or 1) if probe.think_time is None else probe.think_time,
                turn.messages,
                turn.answered_calls,
                words=max(1, round((turn.input_tokens or 0) / fit.tokens_per_word)),
                tokens=max(0, turn.input_tokens or 0),
            )
            for turn in turns
        )

    def _output_tokens(self, row: DatasetRow | DatasetTurn, ends_by_itself: bool) -> int:
        if not self._probe.generates:
            return 0
        if self._probe.output_tokens is None:
            if row.output_tokens:
                return row.output_tokens
            if ends_by_itself:
                return NATURAL_OUTPUT_TOKENS
            if row.answer:
                return counted_tokens(row.answer, self._tokenizer)
        return self._draw(self._output_lengths)

    def _attachments(self, row: DatasetRow) -> tuple[Attachment, ...]:
        try:
            named = [media.read(path) for path in media.files_of(row, self._probe)]
        except Unusable as reason:
            raise UserError(f"a row of the dataset can no longer be sent: {reason}") from None
        added = (each for source in self._media for each in source.next())
        own = [*named, *row.attachments]
        if row.placements:
            placed = zip(own, row.placements, strict=True)
            own = [replace(each, placement=placement) for each, placement in placed]
        return (*own, *added)

    def matching_attachments(self, attachments: tuple[Attachment, ...]) -> tuple[Attachment, ...]:
        """A request's attachments, with new ones in place of those that were generated."""
        start = len(attachments) - sum(source.count for source in self._media)
        matching = list(attachments)
        for source in self._media:
            if source.is_generated:
                matching[start : start + source.count] = source.next()
            start += source.count
        return tuple(matching)
