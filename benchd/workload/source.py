"""A probe's requests, one after another."""

import itertools
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.probe import NATURAL_OUTPUT_TOKENS, Expect, ProbeConfig
from benchd.core.errors import UserError
from benchd.core.files import file_stamp
from benchd.core.request import Attachment, Message, Request
from benchd.workload import media, synthetic
from benchd.workload.calibration import Fit
from benchd.workload.dataset import Dataset
from benchd.workload.digest import dataset_digest
from benchd.workload.rows import DatasetRow, Unusable
from benchd.workload.synthetic import UNIQUE_WORDS
from benchd.workload.tokenizer import tokenizer_of

# A file is shuffled through a pool of this size, so a large one need not be read before a run.
POOL_ROWS, POOL_CHARS = 20_000, 64 << 20
BLOCK_TOKENS = 512  # in Mooncake's traces
TOKENS_A_WORD, CHARS_A_TOKEN = 1.3, 4


class PlannedRow(NamedTuple):
    """A row, and the pass through the file that it is from."""

    row: DatasetRow
    salt: str = ""


def with_trace_timing(probe: ProbeConfig) -> ProbeConfig:
    """A trace keeps its own times unless the probe names a load."""
    if probe.dataset is None or probe.rate or probe.stages or probe.concurrency or probe.interval:
        return probe
    if next(Dataset(probe.dataset).rows())[0].at is not None:
        return replace(probe, speed=probe.speed or 1.0, interval=None)
    if probe.speed:
        raise UserError(f"speed applies only to a trace, and {probe.dataset} has no times")
    return probe


class RequestSource:
    def __init__(self, probe: ProbeConfig) -> None:
        self.probe, self.rng = probe, random.Random(probe.seed)
        self.tokenizer = tokenizer_of(probe.tokenizer)
        self._inputs, self._outputs = probe.input_lengths, probe.output_lengths
        kinds = {"image": probe.images, "audio": probe.audio}
        self._media = [media.Attachments(own, kind, self.rng) for kind, own in kinds.items() if own]
        self.dataset = Dataset(probe.dataset, self._check) if probe.dataset else None
        self.trouble: str | None = None  # why the file's rows end early
        self.starved = False  # it gives none at all now, and the last one stands in
        self.first = PlannedRow(DatasetRow(prompt=probe.prompt or ""))
        self.planned: Iterator[PlannedRow] = itertools.repeat(self.first)
        self.digest: str | None = None
        self.stamp = probe.dataset and file_stamp(probe.dataset)
        if self.dataset:
            self.digest = dataset_digest(Dataset(self.dataset.path, self._check))
            rows = self._passes(self.dataset)
            self.first = next(rows)  # a bad file is refused now
            self.planned = itertools.chain([self.first], rows)

    @property
    def notes(self) -> list[str]:
        """What its user should know of the file so far."""
        return [*(self.dataset.skips if self.dataset else ()), *filter(None, [self.trouble])]

    def timed(self, again: bool) -> Iterator[tuple[float, PlannedRow]]:
        """A trace's rows, with their seconds from now. It ends, unless it is to run `again`."""
        origin, start, due = None, 0.0, 0.0
        for planned in self.planned:
            if planned.row.at is not None:
                origin = planned.row.at if origin is None else origin
                # A row that is out of order goes with the one before it.
                due = max(due, start + (planned.row.at - origin) / (self.probe.speed or 1))
                yield due, planned
            elif again:
                origin, start = None, due + 1
            else:
                return

    def request(self, planned: PlannedRow, fit: Fit, force_length: bool) -> tuple[Request, Expect]:
        row, probe = planned.row, self.probe
        expect = probe.expect
        if row.expect:
            own = row.expect
            expect = replace(expect, text=own.text, token_ids=own.token_ids, length=False)
        prompts = [self._prompt(planned, fit, expect) for _ in range(probe.batch_size)]
        models = (
            self.rng.choices(list(probe.models), list(probe.models.values()))
            if probe.models
            else [None]
        )
        history, prompt, token_ids = prompts[0]
        return Request(
            prompt,
            self._output_tokens(row, expect),
            force_length and row.force_length and not expect.ends_by_itself,
            history=history,
            token_ids=token_ids,
            more_prompts=tuple(other for _, other, _ in prompts[1:]),
            attachments=self._attachments(row),
            model=models[0],
            extra=row.extra,
        ), expect

    def _prompt(
        self, planned: PlannedRow, fit: Fit, expect: Expect
    ) -> tuple[tuple[Message, ...], str, tuple[int, ...]]:
        row, probe = planned.row, self.probe
        if not (row.prompt or row.token_ids):
            words = fit.words_for(row.input_tokens or self._inputs.draw(self.rng))
            if row.blocks or probe.repeat:
                block_words = round(BLOCK_TOKENS / fit.tokens_per_word) if row.blocks else words
                blocks = row.blocks or [hash((row.at, words))]
                return (), synthetic.prompt_of_blocks(words, blocks, block_words, planned.salt), ()
            return (
                (),
                synthetic.prompt(
                    words, round(probe.prefix_tokens / fit.tokens_per_word), probe.name
                ),
                (),
            )
        if probe.repeat or expect.of_content:
            return row.history, row.prompt, row.token_ids
        if row.token_ids:  # low IDs are ordinary tokens in every vocabulary
            return (), "", (*(300 + byte for byte in os.urandom(UNIQUE_WORDS)), *row.token_ids)
        opening = " ".join(synthetic.fresh_words(UNIQUE_WORDS)) + "\n"
        if row.history:
            first, *rest = row.history
            return (Message(first.role, opening + first.content), *rest), row.prompt, ()
        return (), opening + row.prompt, ()

    def _output_tokens(self, row: DatasetRow, expect: Expect) -> int:
        if self.probe.output_tokens is None:
            if row.output_tokens:
                return row.output_tokens
            if expect.ends_by_itself:
                return NATURAL_OUTPUT_TOKENS
            if row.answer and self.tokenizer:
                return len(self.tokenizer.encode(row.answer)) or 1
            if row.answer:
                # By characters too, for code and for scripts without spaces.
                by_words, by_bytes = (
                    len(row.answer.split()) * TOKENS_A_WORD,
                    len(row.answer.encode()) / CHARS_A_TOKEN,
                )
                return max(1, round(max(by_words, by_bytes)))
        return self._outputs.draw(self.rng)

    def _attachments(self, row: DatasetRow) -> tuple[Attachment, ...]:
        try:
            own = [media.read(self._image(name)) for name in row.images]
        except Unusable as reason:
            raise UserError(f"a row cannot be sent any more: {reason}") from None
        return (*own, *(each for source in self._media for each in source.next()))

    def _image(self, name: str) -> Path:
        assert self.probe.dataset is not None
        return media.image_in(self.probe.image_folder or self.probe.dataset.parent, name)

    def _check(self, row: DatasetRow) -> None:
        for name in row.images:
            self._image(name)
        if self.probe.speed and row.at is None:
            raise Unusable("it has no time")

    def _passes(self, dataset: Dataset) -> Iterator[PlannedRow]:
        """For ever. A file that goes bad during a run ends its pass, and `trouble` says why."""
        last: PlannedRow | None = None
        for number in itertools.count():
            salt = "" if self.probe.repeat else os.urandom(8).hex()
            given = False
            try:
                for row in _ordered(dataset.rows(), random.Random(f"{self.probe.seed} {number}")):
                    given, self.starved = True, False
                    yield (last := PlannedRow(row, salt))
            except UserError as error:
                if last is None:
                    raise
                self.trouble, self.starved = str(error), not given
                yield last
            if self.probe.speed:
                yield PlannedRow(DatasetRow())  # with no time: the end of a pass


def _ordered(rows: Iterator[tuple[DatasetRow, int]], rng: random.Random) -> Iterator[DatasetRow]:
    """A trace as it is, and any other file shuffled."""
    pool: list[tuple[DatasetRow, int]] = []
    chars = 0
    for row, size in rows:
        if row.at is not None:
            yield row
            continue
        pool.append((row, size))
        chars += size
        while len(pool) > POOL_ROWS or chars > POOL_CHARS:
            place = rng.randrange(len(pool))
            pool[place], pool[-1] = pool[-1], pool[place]
            chars -= pool[-1][1]
            yield pool.pop()[0]
    rng.shuffle(pool)
    yield from (row for row, _ in pool)
