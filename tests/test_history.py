"""The history's summaries, its file and its reports, without a daemon."""

import contextlib
import csv
import json
import math
import random
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchd.core.diagnostic import Diagnostic
from benchd.core.errors import UserError
from benchd.core.events import (
    AlarmCleared,
    AlarmRaised,
    ConversationEnded,
    Paused,
    Removed,
    Restart,
    Resumed,
    Skipped,
)
from benchd.core.record import Outcome, SkipReason
from benchd.core.samples import GpuState, Sample, ServerState
from benchd.history import writer
from benchd.history.collector import Collector, Observation
from benchd.history.errors import HistoryError
from benchd.history.period import Period, parse_period
from benchd.history.reader import open_history
from benchd.history.review import review
from benchd.history.review_tables import failures_table
from benchd.history.schema import DAY, HOUR, MINUTE
from benchd.history.summary import merged
from benchd.history.views import fleet_view, probe_view
from benchd.history.writer import HistoryWriter
from benchd.scrape.cost import Estimate
from tests.helpers import cli, record
from tests.recorded_history import START, Recording, an_eventful_day
from tests.test_report import NASTY, Page

FORMAT_1 = Path(__file__).parent / "data" / "history-format-1.sql"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


def view(path, since, until, key=("t", "p")):
    with open_history(path) as reader:
        period = Period(START + since, START + until, START + until)
        if key:
            return probe_view(reader, key, period)
        fleet = fleet_view(reader, period)
        return fleet | {"probes": [json.loads(bytes(each)) for each in fleet["probes"]]}


def reply(ttft=0.1, **fields):
    return record(**{"target": "t", "probe": "p", "ttft_seconds": ttft, "good": True} | fields)


def test_percentiles_stay_right_when_minutes_are_merged_and_coarsened(path):
    draw, values, recording = random.Random(1), [], Recording(path)
    for minute in range(180):  # a few busy, slow minutes, which a mean of percentiles would hide
        count, median = (200, 2.0) if minute % 40 == 7 else (10, 0.1)
        values += (ttfts := [median * draw.lognormvariate(0, 0.5) for _ in range(count)])
        recording.run(MINUTE, map(reply, ttfts))
    steps = []
    for age in (0, 3 * DAY, 9 * DAY):
        recording.stop_for(age)
        seen = view(path, 0, 3 * HOUR)
        steps.append(seen["step"])
        assert seen["total"]["requests"] == len(values)
        for percent in (50, 95, 99):
            exact = sorted(values)[math.ceil(percent * len(values) / 100) - 1]
            assert seen["total"]["signals"]["ttft"][f"p{percent}"] == pytest.approx(exact, 0.011)
    assert steps == [MINUTE, 10 * MINUTE, HOUR]
    recording.stop_for(20 * DAY)
    assert view(path, 0, 3 * HOUR)["total"]["requests"] == 0
    assert not view(path, 0, 33 * DAY, key=None)["probes"]


def test_a_stop_a_freeze_and_a_pause_are_never_healthy_time(path):
    recording = Recording(path)
    recording.run(2 * MINUTE, [reply()])
    recording.stop_for(3 * MINUTE)
    recording.run(MINUTE, [reply()])
    recording.now += 2 * MINUTE  # the process is frozen
    recording.run(30, [reply()])
    recording.add(Paused(time=recording.now + 1, target="t", probe="p"))
    recording.now += 5  # the next sample
    recording.run(85, state="paused")
    recording.add(Resumed(time=recording.now, target="t", probe="p"))
    recording.run(MINUTE, [reply()])
    seen = view(path, 0, 11 * MINUTE)
    ok, gap = {"ok": 60}, {}
    assert seen["states"] == [
        *(ok, ok, gap, gap, gap, ok, gap, gap),
        *({"ok": 31, "paused": 29}, {"paused": 60}, ok),
    ]
    medians = seen["signals"]["ttft"]["p50"]
    assert [n for n, value in enumerate(medians) if value is not None] == [0, 5, 8, 10]
    [hourly] = view(path, 0, 24 * HOUR, key=None)["probes"]
    assert hourly["states"][:2] == [{"ok": 271, "paused": 89}, {}]


def test_a_clock_that_is_set_back_loses_and_doubles_nothing(path):
    recording = Recording(path)
    recording.run(5 * MINUTE, [reply()] * 3)
    recording.now = START
    recording.run(5 * MINUTE, [reply()] * 4)
    assert view(path, 0, HOUR)["total"]["requests"] == 7


def test_failures_and_skips_count_against_the_server_and_cancellations_do_not(path):
    entries = [reply(), reply(good=False), reply(9, outcome=Outcome.CANCELLED, good=None)]
    entries += [
        reply(0.001, outcome=Outcome.SERVER_ERROR, good=False, error=f"id {n}", time=START)
        for n in range(50)
    ]
    entries += [
        Skipped(time=START, target="t", probe="p", reason=reason, count=8)
        for reason in (SkipReason.BACKOFF, SkipReason.PAUSED)
    ]
    Recording(path).run(MINUTE, entries)
    total, failures = (view(path, 0, HOUR)[name] for name in ("total", "failures"))
    assert (total["requests"], total["failed"], total["good_share"]) == (52, 50, 1 / 60)
    assert total["signals"]["ttft"] == {"p50": 0.1, "p95": 0.1, "p99": 0.1}
    counts = {failure.error: failure.count for failure in failures}
    assert counts == {"id 0": 1, "id 1": 1, "id 2": 1, "other messages": 47}


def test_turns_are_kept_apart_and_the_end_of_a_conversation_is_no_event(path):
    def conversation(cached):
        yield reply(1.0, session="s", turn=1, input_tokens=100)
        yield reply(0.2, session="s", turn=2, input_tokens=200, cached_tokens=cached)
        ended = {"session": "s", "started": START, "turns": 2, "ending": "completed"}
        yield ConversationEnded(time=START, target="t", probe="p", **ended)

    recording = Recording(path)
    recording.run(MINUTE, conversation(cached=None))
    assert view(path, 0, 2 * MINUTE)["cached_share"] == {}  # the server may never report any
    recording.run(MINUTE, conversation(cached=100))
    seen = view(path, 0, 2 * MINUTE)
    assert seen["cached_share"] == {"first": [0, 0], "later": [0, 0.5]}
    medians = {name: each["p50"] for name, each in seen["total"]["signals"].items()}
    assert medians == {"first_turn_ttft": 1.0, "later_turn_ttft": 0.2}
    assert (seen["total"]["conversations"], seen["events"]) == ({"completed": 2}, [])


def test_energy_per_input_token_is_not_taken_for_that_per_output_token(path):
    def cost(target, kind="output"):
        return Estimate(0.25, "server", 100.0) if kind == "input" else None

    gpu = GpuState(uuid="a", targets=("t",))
    sample = Sample(time=START, source="energy", targets=("t",), gpus=(gpu,))
    Recording(path, cost=cost).run(MINUTE, [reply(None, inputs=8), sample])
    total = view(path, 0, MINUTE)["total"]
    assert (total["joules_per_input_token"], total["joules_per_output_token"]) == (0.25, None)
    assert total["inputs"] == 8


def test_the_split_of_ttft_the_queue_and_energy(path):
    costs = iter([Estimate(1.0, "server", 300.0), Estimate(10.0, "server", 100.0)])
    recording = Recording(path, cost=lambda target: next(costs))
    times = {"round_trip_seconds": 0.002, "minimal_seconds": 0.012, "long_seconds": 0.212}
    entries = [
        reply(input_tokens=150, cached_tokens=100),
        Diagnostic(time=0, target="t", probe="p", outcome=Outcome.OK, extra_tokens=200, **times),
    ]
    for waiting, watts in ((1, 150), (4, 50)):
        gpus = tuple(GpuState(uuid=uuid, targets=("t",), power_watts=watts) for uuid in "ab")
        entries.append(Sample(time=0, source="energy", targets=("t",), gpus=gpus))
        server = ServerState(waiting=waiting)
        entries.append(Sample(time=0, source="server", targets=("t",), server=server))
    recording.run(MINUTE, entries)
    seen = view(path, 0, MINUTE)
    assert seen["ttft_split"] == {"network": [0.002], "fixed": [0.01], "prefill": [0.05]}
    assert seen["server"] == {"waiting": [2.5], "running": [None]}
    # 400 W for 310 tokens a second, and not the mean of 1 and 10.
    assert seen["energy"] == {
        "watts": [200],
        "joules_per_output_token": [1.29],
        "joules_per_input_token": [None],
    }


def test_an_alarm_is_one_row_with_its_evidence_across_a_restart(path):
    alarm = {"target": "t", "probe": "p", "signal": "tpot", "onset": START + 10}
    alarm |= {"cause": "queueing", "evidence": ("requests waiting: 9",), "severity": "warning"}
    recording = Recording(path)
    recording.run(MINUTE, [AlarmRaised(time=START + 50, ratio=1.4, **alarm)])
    assert [each["ending"] for each in view(path, 0, HOUR)["alarms"]] == [None]
    recording.stop_for(HOUR)
    recording.add(Removed(time=recording.now, target="t", probe="p"))
    recording.add(AlarmCleared(time=recording.now, ratio=2, ending="removed", **alarm))
    recording.stop_for(0)
    [kept] = view(path, 30 * MINUTE, 40 * MINUTE)["alarms"]  # it began before and ended after
    assert (kept["ending"], kept["seen_at"]) == ("removed", START + HOUR + MINUTE)
    assert kept["summary"] == "TPOT was ×2.00 its baseline: requests were queueing"
    assert kept["evidence"] == ("requests waiting: 9",)


def test_a_flapping_probe_hides_no_restart(path):
    recording = Recording(path)
    recording.add(Restart(time=START, target="t"))
    for _ in range(150):
        recording.run(5, state="down")
        recording.run(5)
    kinds = [event.kind for event in view(path, 0, HOUR)["events"]]
    assert kinds == ["state"] * 200 + ["restart"]


def test_removed_probes_leave_nothing_in_memory():
    collector = Collector(START, MINUTE, 7, lambda target: None)
    collector.observe([Observation(("t", "p"), "ok", "", {})], START)
    collector.add(Removed(time=START + 3, target="t", probe="p"))
    assert collector.take_batch().intervals[0].summary.state_seconds == {"ok": 3}
    assert not collector._targets


def test_at_its_size_limit_the_file_gives_up_resolution_before_time(path):
    draw, recording = random.Random(2), Recording(path, max_bytes=250_000)
    for _ in range(24 * 60):
        recording.run(MINUTE, [reply(draw.lognormvariate(0, 1)) for _ in range(5)], write=False)
    for _ in range(2):  # the first write is still in the log
        recording.stop_for(0)
    assert path.stat().st_size <= 250_000
    assert view(path, 23 * HOUR, 24 * HOUR)["step"] == MINUTE
    assert view(path, 0, HOUR)["step"] == 10 * MINUTE
    assert view(path, 0, 24 * HOUR)["total"]["requests"] == 5 * 24 * 60


def test_lists_are_bounded_and_keep_the_newest(path, monkeypatch):
    monkeypatch.setitem(writer.MAX_ROWS, "events", 3)
    Recording(path).run(MINUTE, [Restart(time=START + n, target="t") for n in range(10)])
    assert [event.time - START for event in view(path, 0, HOUR)["events"]] == [9, 8, 7]


def test_a_damaged_summary_is_a_gap_and_never_a_figure(path):
    recording = Recording(path)
    recording.run(MINUTE, [reply(0.1)])
    recording.stop_for(0)
    database = sqlite3.connect(path, isolation_level=None)
    [(whole,)] = database.execute("SELECT figures FROM minutes")
    for index in range(len(whole)):
        flipped = whole[:index] + bytes([whole[index] ^ 16]) + whole[index + 1 :]
        for damaged in (flipped, whole[:index]):
            database.execute("UPDATE minutes SET figures = ?", (damaged,))
            seen = view(path, 0, MINUTE)
            assert seen["states"] == [{}] or seen["signals"]["ttft"]["p50"] == [0.1]
    database.close()
    assert seen["states"] == [{}]


def test_damaged_states_are_a_gap_and_a_damaged_list_row_costs_only_itself(path):
    an_eventful_day(path, probes=3, hours=3)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE minutes SET states = CAST(replace(states, '60', '20') AS BLOB)")
        database.execute("UPDATE alarms SET alarm = x'7b'")
        database.execute("UPDATE events SET kind = x'ff' WHERE kind = 'restart'")
    seen = view(path, HOUR, 2 * HOUR, ("t01", "p"))
    assert not any(seen["states"]) and not seen["alarms"]
    assert seen["total"]["requests"] == 6 and [each.kind for each in seen["events"]] == ["state"]


def test_a_failure_is_dated_by_its_end_and_a_count_from_outside_the_period_says_so(path):
    recording = Recording(path)
    for minute in range(3):
        timeout = {"outcome": Outcome.TIMEOUT, "error": "late", "duration_seconds": 40}
        recording.run(MINUTE, [reply(time=START + minute * MINUTE, **timeout)])
    recording.stop_for(0)
    with open_history(path) as reader:
        whole, part = (review(reader, Period(START, START + n, START + HOUR)) for n in (180, 60))
    assert (whole.failures[0].first - START, whole.failures[0].last - START) == (40, 160)
    assert not failures_table(whole, 9).notes and "outside" in failures_table(part, 9).notes[0]


def test_damage_anywhere_in_the_file_is_an_error_that_writing_recovers_from(path):
    an_eventful_day(path, probes=2, hours=1)
    whole, draw, refused = path.read_bytes(), random.Random(3), 0
    for _ in range(40):
        damaged = bytearray(whole)
        at = draw.randrange(len(whole) // 4096) * 4096 + draw.choice([0, 8, 100, 4000])
        damaged[at : at + 64] = draw.randbytes(64)
        for each in path.parent.iterdir():
            each.unlink()
        path.write_bytes(damaged)
        try:
            for key in (("t00", "p"), None):
                view(path, 0, HOUR, key)
        except HistoryError:
            refused += 1
        recording = Recording(path, now=START + HOUR)
        recording.run(MINUTE, [reply()])
        recording.stop_for(0)
    assert refused


def test_a_deleted_file_is_made_again(path):
    recording = Recording(path)
    recording.run(MINUTE, [reply()])
    path.unlink()
    recording.run(MINUTE, [reply()] * 2)
    assert view(path, 0, HOUR)["total"]["requests"] == 2


def test_the_last_of_the_disk_is_left_for_the_baselines(path, monkeypatch):
    monkeypatch.setattr(writer, "RESERVED_BYTES", math.inf)
    monkeypatch.setattr(writer, "RESERVED_SHARE", 1.01)
    with pytest.raises(HistoryError, match="the disk is full, or nearly"):
        Recording(path).run(MINUTE, [reply()])
    assert not path.exists()


WRITES_FOR_EVER = """
import sys, pathlib
from tests.recorded_history import Recording
from tests.helpers import record
recording = Recording(pathlib.Path(sys.argv[1]), keys=[(f"t{n}", "p") for n in range(20)])
for minute in range(10_000):
    recording.run(60, [record(target=f"t{n}", probe="p") for n in range(20)])
    print(minute, flush=True)
"""


def test_a_kill_leaves_whole_minutes_at_every_level(path):
    command = [sys.executable, "-c", WRITES_FOR_EVER, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=FORMAT_1.parents[2]) as process:
        while int(process.stdout.readline()) < 12:
            pass
        process.send_signal(signal.SIGKILL)
    counts = {
        view(path, 0, until, (target, "p"))["total"]["requests"]
        for until in (6 * HOUR, DAY, 30 * DAY)
        for target in ("t0", "t19")
    }
    assert len(counts) == 1 and counts.pop() > 12


def test_a_file_of_format_1_opens_whole(path):
    with sqlite3.connect(path) as database:
        database.executescript(FORMAT_1.read_text())
    database.close()
    seen = view(path, 0, 2 * MINUTE)
    assert seen["signals"]["ttft"]["p50"] == [0.1, 0.25] and seen["server"]["waiting"] == [3, None]
    assert seen["states"] == [{"ok": 60}, {"regressed": 60}]
    assert seen["alarms"][0]["summary"] == "TTFT was ×2.50 its baseline: prefill was slower"
    assert [each.error for each in seen["failures"]] == ["HTTP 500"]
    assert [each.kind for each in seen["events"]] == ["state", "restart"]
    HistoryWriter(path).write(Recording(path).collector.take_batch(), START, DAY)
    assert not list(path.parent.glob("*.damaged-*"))


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        ("24h", None, (-DAY, 0)),
        ("1h", "2d", (-2 * DAY - HOUR, -2 * DAY)),
        ("2027-01-14T06:00Z", "2027-01-14 09:00+02:00", (-18 * HOUR, -17 * HOUR)),
        ("1w", "now", (-7 * DAY, 0)),
        ("2027-01-14 06:00:00 UTC", "2027-01-14T09:00 02:00", (-18 * HOUR, -17 * HOUR)),
        (str(START - 90), str(START + 90), (-90, 0)),
    ],
)
def test_the_ways_to_write_a_period(since, until, expected):
    period = parse_period(since, until, START)
    assert (period.since - START, period.until - START) == expected


@pytest.mark.parametrize(
    "since", ["", "0", "-1h", "nan", "1e9", "0001-01-01T99", "24", "20270102", "1M", "9" * 400]
)
def test_what_is_not_a_period(since):
    with pytest.raises(UserError, match="since must be"):
        parse_period(since, None, START)


@pytest.fixture(scope="module")
def past_day(tmp_path_factory):
    """The flags that report on a recorded day."""
    folder, start = tmp_path_factory.mktemp("state"), int(time.time() // DAY - 1) * DAY
    an_eventful_day(folder / "history.db", probes=30, hours=6, start=start, name=NASTY)
    return ["--state-dir", folder, "--since", start, "--until", start + 6 * HOUR]


async def test_the_report_puts_the_worst_first_and_tells_what_was_not_measured(past_day, tmp_path):
    files = [f"--{kind}={tmp_path}/out.{kind}" for kind in ("json", "csv", "markdown")]
    status, output = await cli("report", *past_day, *files)
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0 and rows[0].endswith("06:00:00 UTC")
    assert rows[3].startswith("t01/p 83.3% 30 0 100% 100 ms 300 ms")
    assert rows[3].endswith("1 regressed 1 h") and rows[4].endswith("0 down 30 min")
    assert any(row.startswith("t03/p 66.7%") and row.endswith("paused 1 h") for row in rows)
    assert "TTFT was ×3.00 its baseline since version 2: prefill was slower" in output
    content = json.loads((tmp_path / "out.json").read_text())
    assert len(content["probes"]) == 30 and content["probes"][1]["good_share"] == 0.9
    assert content["alarms"][0]["evidence"] == [NASTY] == [content["failures"][0]["error"]]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["regressed_seconds"] == "3600.0"
    assert "<script>" not in (tmp_path / "out.markdown").read_text()


async def test_the_html_report_has_clock_times_alarms_gaps_and_a_plot_for_each(past_day, tmp_path):
    assert (await cli("report", *past_day, "--html", tmp_path / "out.html"))[0] == 0
    page = Page(text := (tmp_path / "out.html").read_text())
    assert "script" not in page.tags and page.facts["Latency alarms"] == "1 0 still open"
    assert page.plots[:3] == ["t01/p · TTFT", "t02/p · TTFT", "t02/p · good requests"]
    assert len(page.plots) == 31 and page.labels.count("not measured") == 31
    assert {"TTFT ×3.00", "paused"} <= set(page.labels) and ">02:00</text>" in text
    assert "the server restarted" in text and len(text) < 500_000


async def test_a_report_with_nothing_to_read_says_so(past_day, tmp_path):
    status, output = await cli("report", *past_day[:2], "--since=1h", "--until=20d")
    assert status == 3 and "the history holds nothing" in output
    (tmp_path / "history.db").write_bytes(b"not a database" * 100)
    for arguments, error in (
        (["--since=1h", "--state-dir", tmp_path / "none"], "with its --state-dir"),
        (["--since=1h", "--state-dir", tmp_path], "file is not a database)\n"),
        (["--since=soon"], "--since must be a duration"),
        (["--until=1h"], "give a FILE, or --since"),
        (["--since=1h", __file__], "take no FILE"),
    ):
        status, output = await cli("report", *arguments)
        assert status == 2 and error in output


@pytest.mark.parametrize(("since", "until"), [(0, 300), (7, 281), (61, 119), (50, 70), (0, 60)])
def test_a_total_read_by_the_hour_is_that_of_its_intervals(path, since, until):
    an_eventful_day(path, probes=4, hours=6)
    period = Period(START + since * MINUTE, START + until * MINUTE, START + DAY)
    with open_history(path) as reader:
        grid = reader.grid(period, 144)
        for key in reader.probes(grid.start):
            total, parts = reader.total(key, grid), merged(reader.summaries(key, grid))
            assert total.counts == parts.counts and total.state_seconds == parts.state_seconds
            assert total.percentile("ttft", 50) == parts.percentile("ttft", 50)
        assert parts.counts
