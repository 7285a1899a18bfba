"""Sets the garbage collector up for the commands that read long files."""

import gc


def collect_garbage_rarely() -> None:
    """Reading records makes no cycles, and searching for them would take a tenth of its time."""
    gc.freeze()
    gc.set_threshold(1_000_000)
