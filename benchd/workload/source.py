"""A probe's requests, one after another, from synthetic prompts or from a dataset."""

import itertools
import os
import random
import threading
from collections.abc import Iterator
from functools import partial

from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.request import Attachment
from benchd.core.tasks import locked
from benchd.core.text import printable
from benchd.workload.builder import Content, RequestBuilder
from benchd.workload.calibration import PromptFit
from benchd.workload.dataset import Dataset, read_options
from benchd.workload.digest import dataset_digest, file_digest
from benchd.workload.expectations import cannot_be_met
from benchd.workload.formats.fields import overrule_output_lengths
from benchd.workload.passes import Passes, PlannedRow
from benchd.workload.resolve import (
    file_stamps,
    with_system_text,
)
from benchd.workload.row_check import check_row
from benchd.workload.rows import DatasetRow
from benchd.workload.tokenizer import tokenizer_of

TRACE_REPEAT_GAP = 1  # seconds between the end of a trace and its next pass


class RequestSource:
    """Builds a probe's requests. `planned` yields its rows endlessly; `content` fills one in."""

    def __init__(self, probe: ProbeConfig, salt: str | None = None) -> None:
        """Sources with the same `salt` make the same prefixes of a trace's blocks."""
        self.salt = salt or os.urandom(8).hex()
        self.stamps = file_stamps(probe)  # from before the files are read
        self._configured, probe = probe, with_system_text(probe)
        self.probe = probe
        if not probe.dataset and (problem := cannot_be_met(probe.expect, probe.extra)):
            raise UserError(f"expect cannot be judged: {problem}; see the probe's extra")
        self.tokenizer = tokenizer_of(probe.tokenizer)
        self._builder = RequestBuilder(probe, self.tokenizer)
        self.dataset: Dataset | None = None
        self.reading: str | None = None  # one line on how the dataset is read
        self.first = PlannedRow(DatasetRow(prompt=probe.prompt or ""))
        self.planned: Iterator[PlannedRow] = itertools.repeat(self.first)
        self.digest: str | None = None  # of the first rows
        self._has_more_rows = False
        self._passes: Passes | None = None
        if probe.dataset:
            self._start_reading()

    def _start_reading(self) -> None:
        """A bad file is refused now."""
        path, options = self.probe.dataset, read_options(self.probe)
        assert path is not None
        check = partial(check_row, self.probe, self.tokenizer)
        sample = Dataset(path, options, check)
        self.digest, self._has_more_rows = dataset_digest(sample)
        sample.check_mapped_fields()
        self.dataset = Dataset(path, options, check)
        self._passes = Passes(self.dataset, self.probe, self.salt)
        rows = self._passes.planned()
        self.first = next(rows)
        self.planned = locked(itertools.chain([self.first], rows), threading.Lock())
        # A trace has been read no further than its first rows, and any other file much further.
        reading = sample.reading if self.first.row.at is not None else self.dataset.reading
        probe = self.probe
        has_filter = probe.min_output_tokens or probe.max_output_tokens
        if probe.output_tokens is not None and not has_filter:
            overrule_output_lengths(reading)
        self.reading = f"{printable(path.name)} is read as {reading.describe()}"

    def files_have_changed(self) -> bool:
        return file_stamps(self._configured) != self.stamps

    @property
    def rng(self) -> random.Random:
        """Draws the lengths, the models and the attachments."""
        return self._builder.rng

    @property
    def read_error(self) -> str | None:
        """The error that last cut a pass through the file short."""
        return self._passes.read_error if self._passes else None

    @property
    def has_no_rows(self) -> bool:
        """Whether the file yields no rows now, so that its last good row is repeated."""
        return self._passes is not None and self._passes.has_no_rows

    @property
    def is_costly(self) -> bool:
        return self._builder.is_costly

    @property
    def is_uniform(self) -> bool:
        return self._builder.is_uniform

    @property
    def repeats_prompts(self) -> bool:
        """Whether its prompts, or their system messages, may be in the server's cache."""
        row, probe = self.first.row, self.probe
        is_unchanged = probe.repeat or probe.expect.needs_exact_prompt or row.expect
        return bool(is_unchanged or row.blocks or probe.system or probe.warm_system)

    def whole_digest(self) -> str | None:
        """Of a dataset that goes on after the rows of `digest`. It reads the whole file."""
        if not (self.dataset and self._has_more_rows):
            return None
        return file_digest(self.dataset.path, self.stamps[0])

    @property
    def notes(self) -> list[str]:
        """Notes for the user on the rows skipped and the errors met in the file so far."""
        return [
            *(self.dataset.notes if self.dataset else ()),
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

    def content(self, planned: PlannedRow, fit: PromptFit) -> Content:
        return self._builder.content(planned, fit)

    def matching_attachments(self, attachments: tuple[Attachment, ...]) -> tuple[Attachment, ...]:
        return self._builder.matching_attachments(attachments)
