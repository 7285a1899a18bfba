"""A probe's requests, one after another, from synthetic prompts or from a dataset.

A dataset is read in endless passes. Each pass is shuffled through a pool of at most POOL_ROWS rows
or POOL_CHARS characters: once the pool is full, each row that is read pushes a random row out. A
small file is thus shuffled completely, and a large one need not be read before the run starts. The
order depends only on the probe's seed and the number of the pass. A trace is never shuffled.

Unless the probe sets `repeat` or checks the output's content, a dataset's prompt starts with
UNIQUE_WORDS random words, so that the server's prefix cache cannot answer it. Rows of a trace share
prefixes as recorded, in blocks of BLOCK_TOKENS tokens, but only within one pass.
"""

import contextlib
import itertools
import os
import random
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.probe import NATURAL_OUTPUT_TOKENS, ProbeConfig
from benchd.config.probe_sections import Expect
from benchd.core.errors import UserError
from benchd.core.files import file_stamp
from benchd.core.request import Attachment, Message, Request
from benchd.core.tasks import locked
from benchd.workload import media, synthetic
from benchd.workload.calibration import PromptFit
from benchd.workload.dataset import Dataset
from benchd.workload.digest import dataset_digest, file_digest
from benchd.workload.rows import TOKENS_PER_WORD, DatasetRow, Unusable
from benchd.workload.synthetic import UNIQUE_WORDS
from benchd.workload.tokenizer import tokenizer_of

POOL_ROWS, POOL_CHARS = 20_000, 64 << 20
BLOCK_TOKENS = 512  # in Mooncake's traces
BYTES_PER_TOKEN = 4  # to estimate an answer's length without a tokenizer
FIRST_PLAIN_TOKEN_ID = 300  # the 256 IDs from here are ordinary tokens in every vocabulary
LONG_PROMPT_TOKENS = 16_000  # from here on, a prompt takes over 0.1 ms to build
# A word is at least one token, and so are this many bytes beyond ASCII, or Chinese characters.
MOST_BYTES_PER_TOKEN, MOST_IDEOGRAPHS_PER_TOKEN = 8, 2.2
KEPT_WORD_SHARE = 0.9  # a tokenizer may drop a few
_IDEOGRAPHS = re.compile(r"[\u4e00-\u9fff]+")
TRACE_REPEAT_GAP = 1  # seconds between the end of a trace and its next pass


class PlannedRow(NamedTuple):
    """A row to send. `salt` is new for each pass, so that passes share no cached prefixes."""

    row: DatasetRow
    salt: str = ""


def with_trace_timing(probe: ProbeConfig) -> ProbeConfig:
    """A trace keeps its own times unless the probe names a load."""
    if probe.dataset is None or probe.rate or probe.stages or probe.concurrency or probe.interval:
        return probe
    if next(Dataset(probe.dataset).rows())[0].at is not None:
        return replace(probe, speed=probe.speed or 1.0, interval=None)
    if probe.speed:
        raise UserError(f"speed applies only to a trace, and {probe.dataset} has no timestamps")
    return probe


class TraceSpan(NamedTuple):
    """The seconds that a trace's first rows take to replay, and whether those are all its rows."""

    seconds: float
    whole: bool


def trace_span(probe: ProbeConfig, most_rows: int) -> TraceSpan:
    """Reads at most so many rows, since a trace may have millions."""
    assert probe.dataset and probe.speed
    times: list[float | None] = []
    # A file that goes bad ends the trace there, and the run then has a note on it.
    with contextlib.suppress(UserError), contextlib.closing(Dataset(probe.dataset).rows()) as rows:
        for row, _ in itertools.islice(rows, most_rows + 1):
            times.append(row.at)
    counted = [at for at in times[:most_rows] if at is not None]
    seconds = max(counted) - counted[0] if counted else 0.0
    return TraceSpan(seconds / probe.speed, len(times) <= most_rows)


class RequestSource:
    """Builds a probe's requests. `planned` yields its rows endlessly; `request` fills one in."""

    def __init__(self, probe: ProbeConfig) -> None:
        self.probe, self.rng = probe, random.Random(probe.seed)
        self.tokenizer = tokenizer_of(probe.tokenizer)
        self._input_lengths, self._output_lengths = probe.input_lengths, probe.output_lengths
        kinds = {"image": probe.images, "audio": probe.audio}
        self._media = [
            media.Attachments(config, kind, self.rng) for kind, config in kinds.items() if config
        ]
        self.dataset = Dataset(probe.dataset, self._check) if probe.dataset else None
        self.read_error: str | None = None  # the error that last cut a pass through the file short
        self.has_no_rows = False  # the file yields no rows now, so its last good row is repeated
        self.first = PlannedRow(DatasetRow(prompt=probe.prompt or ""))
        self.planned: Iterator[PlannedRow] = itertools.repeat(self.first)
        self.digest: str | None = None  # of the first rows
        self._has_more_rows = False
        self.stamp = probe.dataset and file_stamp(probe.dataset)
        if self.dataset:
            self.digest, self._has_more_rows = dataset_digest(
                Dataset(self.dataset.path, self._check)
            )
            rows = self._passes(self.dataset)
            self.first = next(rows)  # a bad file is refused now
            self.planned = locked(itertools.chain([self.first], rows), threading.Lock())

    @property
    def is_costly(self) -> bool:
        """Whether building a request may take long enough to delay it."""
        text_tokens = len(self.probe.prompt or "") / BYTES_PER_TOKEN
        longest = max(text_tokens, 2 * self._input_lengths.mean) * self.probe.batch_size
        return bool(self.dataset or self._media or self.tokenizer) or longest > LONG_PROMPT_TOKENS

    @property
    def repeats_prompts(self) -> bool:
        """Whether its prompts are sent unchanged, so that the server's cache may hold them."""
        row = self.first.row
        return bool(self.probe.repeat or self.probe.expect.of_content or row.expect or row.blocks)

    def whole_digest(self) -> str | None:
        """Of a dataset that goes on after the rows of `digest`. It reads the whole file."""
        if not (self.dataset and self._has_more_rows):
            return None
        return file_digest(self.dataset.path, self.stamp)

    @property
    def notes(self) -> list[str]:
        """Notes for the user on the rows skipped and the errors met in the file so far."""
        return [
            *(self.dataset.skip_notes if self.dataset else ()),
            *filter(None, [self.read_error]),
        ]

    def timed(self, again: bool) -> Iterator[tuple[float, PlannedRow]]:
        """A trace's rows, each with its offset in seconds. The trace repeats if `again` is set."""
        origin, start, due = None, 0.0, 0.0
        for planned in self.planned:
            if planned.row.at is not None:
                origin = planned.row.at if origin is None else origin
                # A row that is out of order goes with the one before it.
                due = max(due, start + (planned.row.at - origin) / (self.probe.speed or 1))
                yield due, planned
            elif again:
                origin, start = None, due + TRACE_REPEAT_GAP
            else:
                return

    def request(self, planned: PlannedRow, fit: PromptFit) -> tuple[Request, Expect]:
        row, probe = planned.row, self.probe
        expect = probe.expect
        if row.expect:
            expect = replace(
                expect, text=row.expect.text, token_ids=row.expect.token_ids, length=False
            )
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
            row.force_length and not expect.ends_by_itself,
            history=history,
            token_ids=token_ids,
            more_prompts=tuple(other for _, other, _ in prompts[1:]),
            attachments=self._attachments(row),
            model=models[0],
            extra=row.extra,
            least_input_tokens=_least_tokens(
                history, prompt, token_ids, is_synthetic=not row.prompt
            ),
        ), expect

    def _prompt(
        self, planned: PlannedRow, fit: PromptFit, expect: Expect
    ) -> tuple[tuple[Message, ...], str, tuple[int, ...]]:
        """The history, the prompt and the token IDs to send for a row."""
        row, probe = planned.row, self.probe
        if not (row.prompt or row.token_ids):
            words = fit.words_for(row.input_tokens or self._input_lengths.draw(self.rng))
            if row.blocks or probe.repeat:
                block_words = round(BLOCK_TOKENS / fit.tokens_per_word) if row.blocks else words
                blocks = row.blocks or [hash((row.at, words))]
                return (), synthetic.prompt_of_blocks(words, blocks, block_words, planned.salt), ()
            prefix_words = round(probe.prefix_tokens / fit.tokens_per_word)
            return (), synthetic.prompt(words, prefix_words, probe.name), ()
        if probe.repeat or expect.of_content:
            return row.history, row.prompt, row.token_ids
        if row.token_ids:
            unique_ids = [FIRST_PLAIN_TOKEN_ID + byte for byte in os.urandom(UNIQUE_WORDS)]
            return (), "", (*unique_ids, *row.token_ids)
        opening = synthetic.fresh_text(UNIQUE_WORDS) + "\n"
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
                # Counting bytes covers code, and scripts that have no spaces.
                by_words = len(row.answer.split()) * TOKENS_PER_WORD
                by_bytes = len(row.answer.encode()) / BYTES_PER_TOKEN
                return max(1, round(max(by_words, by_bytes)))
        return self._output_lengths.draw(self.rng)

    def _attachments(self, row: DatasetRow) -> tuple[Attachment, ...]:
        try:
            row_images = [media.read(self._image(name)) for name in row.images]
        except Unusable as reason:
            raise UserError(f"a row of the dataset can no longer be sent: {reason}") from None
        return (*row_images, *(each for source in self._media for each in source.next()))

    def matching_attachments(self, attachments: tuple[Attachment, ...]) -> tuple[Attachment, ...]:
        """A request's attachments, with new ones in place of those that were generated."""
        start = len(attachments) - sum(source.count for source in self._media)
        matching = list(attachments)
        for source in self._media:
            if source.is_generated:
                matching[start : start + source.count] = source.next()
            start += source.count
        return tuple(matching)

    def _image(self, name: str) -> Path:
        assert self.probe.dataset is not None
        return media.image_in(self.probe.image_folder or self.probe.dataset.parent, name)

    def _check(self, row: DatasetRow) -> None:
        for name in row.images:
            self._image(name)
        if self.probe.speed and row.at is None:
            raise Unusable("the row has no timestamp")

    def _passes(self, dataset: Dataset) -> Iterator[PlannedRow]:
        """Endless passes. If the file goes bad, the pass ends and `read_error` is set."""
        last: PlannedRow | None = None
        for number in itertools.count():
            salt = "" if self.probe.repeat else os.urandom(8).hex()
            has_rows = False
            try:
                for row in _shuffled(dataset.rows(), random.Random(f"{self.probe.seed} {number}")):
                    has_rows, self.has_no_rows = True, False
                    yield (last := PlannedRow(row, salt))
            except UserError as error:
                if last is None:
                    raise
                self.read_error, self.has_no_rows = str(error), not has_rows
                yield last
            if self.probe.speed:
                yield PlannedRow(DatasetRow())  # a row with no time marks the end of a pass


def _least_tokens(
    history: tuple[Message, ...], prompt: str, token_ids: tuple[int, ...], is_synthetic: bool
) -> int:
    """The fewest tokens that any tokenizer would make of a prompt."""
    if is_synthetic:
        return round(KEPT_WORD_SHARE * (len(token_ids) or prompt.count(" ") + 1))
    # A chat template may drop parts of earlier answers, such as their reasoning.
    text = " ".join([*(each.content for each in history if each.role != "assistant"), prompt])
    beyond_ascii = len(text.encode(errors="replace")) - len(text)
    ideographs = sum(map(len, _IDEOGRAPHS.findall(text))) if beyond_ascii else 0
    by_script = max(beyond_ascii / MOST_BYTES_PER_TOKEN, ideographs / MOST_IDEOGRAPHS_PER_TOKEN)
    return round(KEPT_WORD_SHARE * max(len(text.split()), by_script))


def _shuffled(rows: Iterator[tuple[DatasetRow, int]], rng: random.Random) -> Iterator[DatasetRow]:
    """Shuffles rows through the pool. The rows of a trace keep their order."""
    pool: list[tuple[DatasetRow, int]] = []
    chars = 0
    for row, size in rows:
        if row.at is not None:
            yield row
            continue
        pool.append((row, size))
        chars += size
        while len(pool) > POOL_ROWS or chars > POOL_CHARS:
            index = rng.randrange(len(pool))
            pool[index], pool[-1] = pool[-1], pool[index]
            chars -= pool[-1][1]
            yield pool.pop()[0]
    rng.shuffle(pool)
    yield from (row for row, _ in pool)
