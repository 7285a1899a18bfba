"""A counter that several processes share, and that none of them can leave locked by dying.

It is the position in a file that they have all inherited. POSIX makes `lseek` on a regular file
atomic, and the position may lie beyond the end. The file is never read or written, so any will do.
"""

import os
import sys


class SharedCounter:
    """`descriptor` is what another process needs for the same counter."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.open(sys.executable, os.O_RDONLY) if descriptor is None else descriptor

    def increment(self) -> int:
        """Returns the new value."""
        return os.lseek(self.descriptor, 1, os.SEEK_CUR)

    def reset(self) -> None:
        os.lseek(self.descriptor, 0, os.SEEK_SET)

    def close(self) -> None:
        os.close(self.descriptor)
