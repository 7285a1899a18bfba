"""The /metrics page, in pieces so small that rendering one never delays a measurement.

prometheus-client takes ten times as long for a line, and a probe has over 300 of them.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from benchd.export.families import Buckets, Family, Point

PIECE_CHARS = 64 << 10
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def render(families: Iterable[Family], accept: str) -> tuple[str, Iterator[bytes]]:
    """The content type that suits the Accept header, and the page."""
    encode, content_type = choose_encoder(accept)

    def pieces() -> Iterator[bytes]:
        piece = ""
        for text in _texts(families, openmetrics="openmetrics" in content_type):
            piece += text
            if len(piece) >= PIECE_CHARS:
                yield piece.encode()
                piece = ""
        yield piece.encode() + encode(PROCESS_COLLECTOR)  # which also ends the page

    return content_type, pieces()


def _texts(families: Iterable[Family], openmetrics: bool) -> Iterator[str]:
    for family in families:
        name = family.name.removesuffix("_total") if openmetrics else family.name
        head = f"# HELP {name} {family.help}\n# TYPE {name} {family.kind}\n"
        for point in family.points:
            yield head + _lines(family.name, point, openmetrics)
            head = ""


def _lines(name: str, point: Point, with_exemplars: bool) -> str:
    labels = ",".join(itertools.starmap(_label, sorted(point.labels.items())))
    value = point.value
    if not isinstance(value, Buckets):
        return f"{name}{{{labels}}} {value}\n" if labels else f"{name} {value}\n"
    start, totals = f'{name}_bucket{{{labels},le="', tuple(itertools.accumulate(value.counts))
    ends = (_bucket_line_ends(value.bounds) % totals).split("\n")
    for bucket, seen in value.exemplars.items() if with_exemplars else ():
        ids = f'span_id="{seen.span_id}",trace_id="{seen.trace_id}"'
        ends[bucket] += f" # {{{ids}}} {seen.value} {seen.time:.3f}"
    buckets = start + f"\n{start}".join(ends)
    return f"{buckets}\n{name}_count{{{labels}}} {totals[-1]}\n{name}_sum{{{labels}}} {value.sum}\n"


@functools.lru_cache(maxsize=4096)
def _label(name: str, value: str | int) -> str:
    return f'{name}="{str(value).translate(_ESCAPES)}"'


@functools.cache
def _bucket_line_ends(bounds: tuple[float, ...]) -> str:
    """What follows `le="` on each bucket's line, as one template that takes all the counts."""
    return "\n".join(f'{le}"}} %d' for le in [*map(floatToGoString, bounds), "+Inf"])
