"""The /metrics page, in pieces so small that rendering one never delays a measurement.

prometheus-client takes ten times as long for a line, and a probe has over 300 of them.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from benchd.export.families import BucketCounts, Family, Labels

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

# The text of each label on the page so far, by its name and value. Series share nearly all of them.
_KnownLabels = defaultdict[str, dict[str | int, str]]


def render(families: Iterable[Family], accept: str) -> tuple[str, Iterator[bytes]]:
    """The content type that suits the Accept header, and the page."""
    encode, content_type = choose_encoder(accept)

    def pieces() -> Iterator[bytes]:
        yield from _pieces(families, openmetrics="openmetrics" in content_type)
        yield encode(PROCESS_COLLECTOR)  # which also ends the page

    return content_type, pieces()


def _pieces(families: Iterable[Family], openmetrics: bool) -> Iterator[bytes]:
    known_labels: _KnownLabels = defaultdict(dict)
    for family in families:
        name = family.name
        listed = name.removesuffix("_total") if openmetrics else name
        head = f"# HELP {listed} {family.help}\n# TYPE {listed} {family.kind}\n"
        for point in family.points:
            labels, value = _labels_text(point.labels, known_labels), point.value
            if isinstance(value, BucketCounts):
                text = head + _histogram(name, labels, value, with_exemplars=openmetrics)
            elif labels:
                text = f"{head}{name}{{{labels}}} {value}\n"
            else:
                text = f"{head}{name} {value}\n"
            head = ""
            yield text.encode()
        yield b""  # the caller may pause here, since even a family without points takes a while


def _labels_text(labels: Labels, known: _KnownLabels) -> str:
    texts = []
    for name in sorted(labels):
        value = labels[name]
        text = known[name].get(value)
        if text is None:
            text = known[name][value] = f'{name}="{str(value).translate(_ESCAPES)}"'
        texts.append(text)
    return ",".join(texts)


def _histogram(name: str, labels: str, buckets: BucketCounts, with_exemplars: bool) -> str:
    """An empty bucket repeats the total before it, so one join makes a whole run of such lines."""
    bounds, start = _bound_texts(buckets.bounds), f'{name}_bucket{{{labels},le="'
    texts, first, total = [start], 0, 0
    for bucket, count in sorted(buckets.filled()):
        if bucket:
            between = f'"}} {total}\n{start}'
            texts += between.join(bounds[first:bucket]), between
        first, total = bucket, total + count
    texts += (
        f'"}} {total}\n{start}'.join(bounds[first:]),
        f'"}} {total}\n{name}_count{{{labels}}} {total}\n{name}_sum{{{labels}}} {buckets.sum}\n',
    )
    text = "".join(texts)
    return _add_exemplars(text, buckets) if with_exemplars and buckets.exemplars else text


def _add_exemplars(histogram: str, buckets: BucketCounts) -> str:
    lines = histogram.split("\n")
    for bucket, seen in buckets.exemplars.items():
        ids = f'span_id="{seen.span_id}",trace_id="{seen.trace_id}"'
        lines[bucket] += f" # {{{ids}}} {seen.value} {seen.time:.3f}"
    return "\n".join(lines)


@functools.cache
def _bound_texts(bounds: tuple[float, ...]) -> list[str]:
    return [*map(floatToGoString, bounds), "+Inf"]
