"""Whether the figures in a file could have been measured, so that sums on them are safe."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from benchd.core.stored_histogram import StoredHistogram
from benchd.results.schema import Window
from benchd.results.verdict import ThresholdVerdict

# Any product or quotient of a few figures between these is finite, and any time is a date.
LEAST, MOST, MOST_SECONDS = 1e-30, 1e18, 1e11


def greatest(name: str) -> float:
    """The greatest plausible value of the field with that name."""
    return MOST_SECONDS if name.endswith(("time", "seconds")) else MOST


def check_plausible(value: Any, name: str = "") -> None:
    """Raises msgspec's ValidationError, as a wrong type does."""
    parts: Iterable[tuple[str, Any]]
    if isinstance(value, Window):
        _require(max(1, value.good, value.failed) <= value.requests, name)
    if isinstance(value, Struct):
        parts = zip(value.__struct_fields__, msgspec.structs.astuple(value), strict=True)
    elif isinstance(value, dict):
        # Of a run's settings, only the lengths are used as numbers.
        kept = [key for key in value if name != "settings" or key.endswith("put_tokens")]
        parts = ((name, value[key]) for key in kept)
    else:
        parts = ((name, item) for item in value)
    for key, part in parts:
        if part is None or isinstance(part, str | ThresholdVerdict):  # a verdict is only shown
            continue
        if isinstance(part, (float, int)):
            if part and not LEAST <= part <= MOST_SECONDS:
                _require(LEAST <= part <= greatest(key), key)
        elif isinstance(part, StoredHistogram):
            _require(part.consistent and part.max <= MOST_SECONDS and part.sum <= MOST, key)
        else:
            check_plausible(part, key)


def _require(holds: bool, name: str) -> None:
    if not holds:
        raise msgspec.ValidationError(f"`{name}` has a value that cannot have been measured")
