"""A signal's last blocks, packed into 40 bytes each. As objects they would take six times that.

The packed form is stored in the state file, so a change to it needs a new format there. A block's
logarithms and its share are whole multiples of 1 / SCALE, so packing them as integers is exact.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from benchd.alarm.blocks import Block, Controls
from benchd.alarm.floats import SCALE
from benchd.alarm.thresholds import LONGEST_SPAN

KEPT_BLOCKS = LONGEST_SPAN

# The fields of a Block in their order, and then those of its Controls.
_BLOCK = struct.Struct("<d3i2HI3i")
_POINT = struct.Struct("<di28x")  # only the start and the typical latency
_COUNTS = struct.Struct("<20xH2xI12x")  # only the requests and the failures
_SIZE = _BLOCK.size
_UNKNOWN = -(1 << 31)  # for a control that is None


class RecentBlocks(Struct, gc=False):
    """At most KEPT_BLOCKS, the oldest first."""

    packed: bytes = b""

    def __post_init__(self) -> None:
        if len(self.packed) % _SIZE:
            raise ValueError("the last of the recent blocks is incomplete")

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> "RecentBlocks":
        recent = cls()
        for block in blocks:
            recent.append(block)
        return recent

    def __len__(self) -> int:
        return len(self.packed) // _SIZE

    def append(self, block: Block) -> None:
        paired, load, peers = block.controls.paired, block.controls.load, block.controls.peers
        self.packed = self.packed[(1 - KEPT_BLOCKS) * _SIZE :] + _BLOCK.pack(
            block.start,
            round(block.log_latency * SCALE),
            round(block.mean_log_latency * SCALE),
            round(block.tail_share * SCALE),
            block.requests,
            block.timeouts,
            block.failures,
            _UNKNOWN if paired is None else round(paired * SCALE),
            _UNKNOWN if load is None else round(load * SCALE),
            _UNKNOWN if peers is None else round(peers * SCALE),
        )

    def from_end(self, position: int) -> Block:
        """The newest block has the position 1."""
        return _block(_BLOCK.unpack_from(self.packed, -position * _SIZE))

    def newest_first(self) -> Iterator[Block]:
        return map(self.from_end, range(1, len(self) + 1))

    def counts_newest_first(self) -> Iterator[tuple[int, int]]:
        """The requests and the failures of each."""
        for offset in range(len(self.packed) - _SIZE, -1, -_SIZE):
            yield _COUNTS.unpack_from(self.packed, offset)

    def last(self, count: int = KEPT_BLOCKS) -> list[Block]:
        return list(map(_block, _BLOCK.iter_unpack(self.packed[-count * _SIZE :])))

    def starts(self, count: int = KEPT_BLOCKS) -> list[float]:
        """Of the last blocks. This and `log_latencies` are several times as fast as `last`."""
        return [start for start, _ in _POINT.iter_unpack(self.packed[-count * _SIZE :])]

    def log_latencies(self, count: int = KEPT_BLOCKS) -> list[float]:
        return [value / SCALE for _, value in _POINT.iter_unpack(self.packed[-count * _SIZE :])]


def _block(fields: tuple[Any, ...]) -> Block:
    start, typical, mean, tail, requests, timeouts, failures, paired, load, peers = fields
    controls = Controls(
        None if paired == _UNKNOWN else paired / SCALE,
        None if load == _UNKNOWN else load / SCALE,
        None if peers == _UNKNOWN else peers / SCALE,
    )
    return Block(
        start, typical / SCALE, mean / SCALE, tail / SCALE, requests, timeouts, failures, controls
    )
