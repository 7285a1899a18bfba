"""Under heavy load, the gaps between chunks come from a weighted sample of the streams."""

import random

from msgspec.structs import replace
from pytest import approx

from benchd.core.events import RunEnded, RunStarted
from benchd.core.record import Outcome
from benchd.core.runs import RunEnding, RunSetup, Split
from benchd.export.jsonl import encode_line
from benchd.results.builder import RunBuilder, merge_shards, runs_from_records
from benchd.results.records_file import RecordsReader
from benchd.results.report.distributions import run_percentiles
from benchd.results.report.levels import csv_row
from benchd.results.report.notes import notes_on
from benchd.results.report.page import page
from benchd.results.schema import Results
from tests.helpers import record
from tests.test_prometheus import DETAIL

SETUP = RunSetup(benchd_version="1", url="u", concurrency=1)
NOTE = (
    "The chunk gaps are estimated from 150 of the 3,300 streams, so a rare stall may be "
    "missing. --time-every-chunk times them all, and takes more CPU."
)


def stream(gap, weight, **fields):
    detail = replace(DETAIL, chunk_gaps=[gap] * 4 if weight else [], gap_weight=weight)
    return record(**{"output_tokens": 5, "ttft_seconds": 0.1, "detail": detail} | fields)


def rising_load():
    """100 streams with gaps of 10 ms that are all timed, then 3,200 of 50 ms, one in 64 timed."""
    return [stream(0.01, 1)] * 100 + [stream(0.05, 64 * (n % 64 == 0)) for n in range(3200)]


def built(records, setup=SETUP):
    builder = RunBuilder("t", 1e9)
    for each in records:
        builder.add(each)
    ending = RunEnding(elapsed_seconds=1, chunk_gaps=builder.summary().chunk_gaps())
    return builder.build(setup, ending), ending


def gap_figures(run):
    return run.chunk_gap_seconds, run.chunk_gap_count, run.chunk_gap_streams, run.streams


def test_the_figures_stand_for_all_streams_when_the_chance_of_being_timed_changes():
    run, _ = built(rising_load())
    assert run.chunk_gap_seconds.p50 == approx(0.05, rel=0.003)
    assert run.chunk_gap_seconds.mean == approx((100 * 0.01 + 3200 * 0.05) / 3300)


def test_users_are_told_what_was_really_measured():
    run, _ = built(rising_load())
    assert gap_figures(run)[1:] == (600, 150, 3300)
    assert NOTE in notes_on(run) and NOTE in page(Results(runs=[run]))
    assert [row[-1] for row in run_percentiles(run).rows if row[0] == "Chunk gap"] == ["600"]
    assert csv_row(run, None).items() >= {"chunk_gap_streams": 150, "streams": 3300}.items()


def test_shards_and_records_give_the_same_sample(tmp_path):
    random.Random(0).shuffle(records := rising_load())
    whole, ending = built(records)
    shards = [built(records[n::2], replace(SETUP, split=Split(2, n, None)))[0] for n in range(2)]
    assert gap_figures(*merge_shards(shards)) == gap_figures(whole)
    place = {"time": 1e9, "target": "t", "probe": "p"}
    entries = RunStarted(**place, setup=SETUP), *records, RunEnded(**place, ending=ending)
    (path := tmp_path / "records").write_bytes(b"".join(map(encode_line, entries)))
    assert gap_figures(*runs_from_records(RecordsReader(path))) == gap_figures(whole)


def test_a_sample_that_missed_every_stream_is_not_silent():
    run, _ = built([stream(0.01, 0)] * 9)
    assert run.chunk_gap_seconds is None
    assert any("none of the 9 streams was sampled" in note for note in notes_on(run))


def test_requests_that_can_have_no_gaps_do_not_count_as_left_out():
    others = {"output_tokens": 1}, {"stream": False}, {"outcome": Outcome.SERVER_ERROR}
    run, _ = built([stream(0.01, 1), *(stream(0.01, 0, **each) for each in others)])
    assert gap_figures(run)[1:] == (4, 1, 1) and "chunk" not in " ".join(notes_on(run))
