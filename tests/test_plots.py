"""The axes and shapes of a report's plots."""

import random
import re

import pytest

from benchd.results.report.axes import (
    Axis,
    between,
    clock_axis,
    elapsed_axis,
    from_zero,
    logarithmic,
    seconds_axis,
)
from benchd.results.report.plot import Line, Point, Span, figure
from tests.histories import DAY, HOUR, START  # START is 2027-01-15 08:00:00 UTC


def labels(axis, lowest=0, highest=0):
    return list(axis.labels(axis.fit(lowest, highest)))


def test_ticks_are_round():
    assert labels(seconds_axis(), 0.2, 0.73) == ["0", "200 ms", "400 ms", "600 ms", "800 ms"]
    assert labels(Axis(""), 0, 2204) == ["0", "500", "1,000", "1,500", "2,000", "2,500"]
    assert labels(elapsed_axis("", 500)) == ["0", "2 min", "4 min", "6 min", "8 min"]
    assert logarithmic(0.06, 5).ticks == pytest.approx([0.1, 0.3, 1, 3])


@pytest.mark.parametrize("fit", [from_zero, between, logarithmic])
def test_any_range_fits_its_scale_and_has_a_few_different_labels(fit):
    rng, axis = random.Random(0), seconds_axis()._replace(fit=fit)
    for _ in range(2000):
        lowest = 10 ** rng.uniform(-5, 4)
        highest = lowest * (1 + rng.choice([0, 10 ** rng.uniform(-6, 6)]))
        scale, shown = fit(lowest, highest), labels(axis, lowest, highest)
        assert scale.low <= lowest * (1 + 1e-6) and highest <= scale.high * (1 + 1e-6)
        assert 2 <= len(set(shown)) == len(shown) <= 6, (lowest, highest)


@pytest.mark.parametrize(
    ("seconds", "title", "expected"),
    [
        (50, "2027-01-15, UTC", ["08:00:15", "08:00:30", "08:00:45"]),
        (HOUR, "2027-01-15, UTC", ["08:15", "08:30", "08:45", "09:00"]),
        (DAY, "2027-01-15 to 2027-01-16, UTC", ["12:00", "18:00", "Jan 16", "06:00"]),
        (30 * DAY, "2027-01-15 to 2027-02-14, UTC", ["Jan 21", "Jan 28", "Feb 4", "Feb 11"]),
    ],
)
def test_a_clock_axis_has_round_times_and_names_its_zone(seconds, title, expected):
    axis = clock_axis(START + 7, START + 7 + seconds)
    assert (axis.title, labels(axis)) == (title, expected)


def test_no_line_crosses_a_gap_and_a_lone_point_is_a_dot():
    points = [Point(x, None if x in (10, 12) else 1) for x in (*range(20), *range(90, 101))]
    drawn = figure("", Axis(""), Axis(""), [Line("", points, 0, longest_step=5)])
    stretches = [found.split() for found in re.findall(r'points="(.*?)"', drawn)]
    assert [(each[0], each[-1]) for each in stretches] == [
        ("0.0,0", "90.0,0"),
        ("130.0,0", "190.0,0"),
        ("900.0,0", "1000.0,0"),
    ]
    assert re.findall(r'<circle class="c0" cx="(.*?)"', drawn) == ["11%"]


def test_a_span_is_cut_to_the_axis_and_labelled():
    spans = [Span(START - HOUR, START + 900, "<alarm>"), Span(START - 9, START - 1, "earlier")]
    line = Line("", [Point(START, 1)], 0)
    drawn = figure("", clock_axis(START, START + HOUR), Axis(""), [line], spans=spans)
    assert re.findall(r'<rect x="(.*?)" width="(.*?)"', drawn) == [("0%", "25%")]
    assert "&lt;alarm&gt;</text>" in drawn and "earlier" not in drawn


def test_a_plot_without_a_value_is_left_out():
    assert figure("empty", Axis(""), Axis(""), [Line("", [Point(1, None)], 0)]) == ""
