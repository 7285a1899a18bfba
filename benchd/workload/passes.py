"""A dataset's rows in the order in which they are sent, without end.

Each pass through the file is shuffled through a pool of at most POOL_ROWS rows or POOL_CHARS
characters: once the pool is full, each row that is read pushes a random row out. A small file is
thus shuffled completely, and a large one need not be read before the run starts. The order depends
only on the probe's seed and the number of the pass. A trace is never shuffled.
"""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.workload.dataset import Dataset
from benchd.workload.rows import DatasetRow

POOL_ROWS, POOL_CHARS = 20_000, 64 << 20
_TOKEN_ID_BYTES = 40  # in memory, which is ten times what one takes in a file


class PlannedRow(NamedTuple):
    """A row to send. `salt` is new for each pass, so that passes share no cached prefixes."""

    row: DatasetRow
    salt: str = ""
    others: tuple[DatasetRow, ...] = ()  # the rest of its batch


class Passes:
    """If the file goes bad, the pass ends there and `read_error` is set."""

    def __init__(self, dataset: Dataset, probe: ProbeConfig, salt: str) -> None:
        self._dataset, self._probe, self._salt = dataset, probe, salt
        self.read_error: str | None = None  # the error that last cut a pass through the file short
        self.has_no_rows = False  # the file yields no rows now, so its last good row is repeated

    def planned(self) -> Iterator[PlannedRow]:
        probe = self._probe
        # Each row of a trace is a request of its own, at its own time.
        if probe.generates or probe.speed or probe.batch_size == 1:
            return self._rows()
        return _batched(self._rows(), probe.batch_size)

    def _rows(self) -> Iterator[PlannedRow]:
        last: PlannedRow | None = None
        for number in itertools.count():
            salt = "" if self._probe.repeat else f"{self._salt} {number}"
            rng, has_rows = random.Random(f"{self._probe.seed} {number}"), False
            try:
                for row in _shuffled(self._dataset.rows(), rng):
                    has_rows, self.has_no_rows = True, False
                    yield (last := PlannedRow(row, salt))
            except UserError as error:
                if last is None:
                    raise
                self.read_error, self.has_no_rows = str(error), not has_rows
                yield last
            if self._probe.speed:
                yield PlannedRow(DatasetRow())  # a row with no time marks the end of a pass


def _batched(rows: Iterator[PlannedRow], size: int) -> Iterator[PlannedRow]:
    """Rows of one text each, so many at a time. A row that is a whole request stays as it is."""
    batch: list[PlannedRow] = []
    for planned in rows:
        if planned.row.inputs or planned.row.token_ids:
            yield planned
            continue
        batch.append(planned)
        if len(batch) == size:
            yield batch[0]._replace(others=tuple(each.row for each in batch[1:]))
            batch = []


def _shuffled(rows: Iterator[tuple[DatasetRow, int]], rng: random.Random) -> Iterator[DatasetRow]:
    """Shuffles rows through the pool. The rows of a trace keep their order."""
    pool: list[tuple[DatasetRow, int]] = []
    chars = 0
    for row, size in rows:
        if row.at is not None:
            yield row
            continue
        size = max(size, _TOKEN_ID_BYTES * len(row.token_ids))
        pool.append((row, size))
        chars += size
        while len(pool) > POOL_ROWS or chars > POOL_CHARS:
            index = rng.randrange(len(pool))
            pool[index], pool[-1] = pool[-1], pool[index]
            chars -= pool[-1][1]
            yield pool.pop()[0]
    rng.shuffle(pool)
    yield from (row for row, _ in pool)
