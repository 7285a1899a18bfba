import csv
import html
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchd.core.events import AlarmCleared, AlarmRaised
from benchd.core.runs import Energy, PlanRow
from benchd.export.jsonl import encode_line
from benchd.results.builder import runs_from_records
from benchd.results.records_file import RecordsReader
from benchd.results.report.levels import levels_table
from benchd.results.report.page import page
from benchd.results.report.recorded_events import RecordedEvents
from benchd.results.result_files import read_results
from benchd.results.scaling import with_scaling
from benchd.results.schema import Results
from tests.helpers import cli, record
from tests.histories import HOUR, START, history, step
from tests.runs import run, saved

RELEASED = Path(__file__).parent / "data" / "released"
NASTY = '=1+1|<script>"</td>'


def level(users, joules, **more):
    row = PlanRow("image", {"x": NASTY}, 300, NASTY, f"{NASTY} {users}")
    energy = Energy(gpus=["a"], basis="server", joules_per_output_token=joules, idle_watts=1)
    return run(120, users, concurrency=users, model=NASTY, row=row, energy=energy, **more)


class Page(HTMLParser):
    """A report as a reader finds it, without the reports of each run at its end."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(text)
        self.top = re.split("<h2>Each (?:run|probe)</h2>", text)[0]
        self.facts = {name: plain(text) for name, text in self.all("<dt>(.*?)</dt>(.*?)</div>")}
        self.sections = self.all("<h2>(.*?)</h2>")
        self.plots = [plain(each) for each in self.all("<figcaption>(.*?)</figcaption>")]
        self.labels = [plain(each) for each in self.all('<text class="label.*?>(.*?)</text>')]
        rows = self.all("<tr>(.*?)</tr>")
        self.rows = [[plain(c) for c in re.findall("<t[hd]>(.*?)</t[hd]>", row)] for row in rows]

    def all(self, pattern):
        return re.findall(pattern, self.top)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text.append(data)


def plain(markup):
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def page_of(*runs):
    return Page(page(Results(runs=list(runs))))


def report_of_records(entries):
    events = RecordedEvents()
    return page(Results(runs=runs_from_records(entries, "plots", events)), events)


def fleet_records(probes=30):
    """An hour from 08:00. All are silent from 08:40 to 08:42, and t07 has an alarm before that."""
    alarm = {"target": "t07", "probe": "p", "signal": "ttft", "onset": START + 900, "ratio": 3}
    alarm |= {"cause": "slower_prefill", "evidence": (), "severity": "critical"}
    for n in range(probes):
        slowdown = step(3 if n == 7 else 1, 900, 1800)
        records = list(history(HOUR, n, slowdown, target=f"t{n:02}"))[::4]
        yield from (each for each in records if not 2400 < each.time - START < 2520)
    yield AlarmRaised(time=START + 960, **alarm)
    yield AlarmCleared(time=START + 1800, **alarm)


async def test_every_format_keeps_text_as_text(tmp_path):
    runs = with_scaling([level(1, 3), level(2, 2), level(4, 1, failing=0.5)])
    files = [f"--{kind}={tmp_path}/out.{kind}" for kind in ("csv", "markdown", "html")]
    status, output = await cli("report", saved(tmp_path / "r.json", *runs), *files)
    assert status == 0 and ["cheapest" in line for line in output.splitlines()[1:4]] == [
        False,
        True,
        False,
    ]

    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert rows[0]["model"] == rows[0]["setting x"] == f"'{NASTY}"
    assert float(rows[1]["ttft_seconds_p95"]) == runs[1].ttft_seconds.p95
    assert [row["joules_per_output_token"] for row in rows] == ["3.0", "2.0", "1.0"]
    assert r'| =1+1\|\<script\>"\</td\> 1 |' in (tmp_path / "out.markdown").read_text()

    report = Page((tmp_path / "out.html").read_text())
    assert "script" not in report.tags and report.facts["Model"] == NASTY
    assert "cheapest: 2 users" in report.labels


async def test_records_and_results_together(tmp_path):
    (tmp_path / "day.jsonl").write_bytes(b"".join(map(encode_line, history(1000))))
    status, output = await cli(
        "report", tmp_path / "day.jsonl", saved(tmp_path / "b.json", run()), f"--csv={tmp_path}/o"
    )
    day, bench = csv.DictReader((tmp_path / "o").read_text("utf-8-sig").splitlines())
    assert (status, day["run"], bench["run"], day["good_fraction"]) == (
        0,
        "day: t/p",
        "b: 1 user",
        "1.0",
    )
    assert (
        0.9 < float(day["requests_per_second"]) < 1.1
        and 0.18 < float(day["ttft_seconds_p50"]) < 0.22
    )
    status, output = await cli("report", tmp_path / "b.json", f"--html={tmp_path}/b.json")
    assert status == 2 and "would be overwritten" in output


def test_a_single_run_opens_with_what_was_measured():
    report = Page(page(read_results(RELEASED / "result.json")))
    assert report.facts == {
        "Date": "2027-01-01 04:48:47 UTC",
        "URL": "http://127.0.0.1:18080",
        "Model": "smol",
        "Server": "llamacpp b1-3c585b3",
        "Workload": "40 input tokens, 4 output tokens, streamed",
        "Load": "2 users",
        "Length": "24.3 s, 100 requests",
        "SLO": "none, so every successful request is good",
        "benchd": "0.1.0",
        "TTFT, median": "218 ms p95 423 ms, p99 425 ms",
        "TPOT, median": "33.5 ms p95 97.8 ms, p99 98.6 ms",
        "Output tokens/s": "16.4 4.11 requests/s",
        "Failed requests": "0% 0 of 100",
    }
    assert report.sections == ["Percentiles", "Distributions", "Over time"]


def test_percentiles_and_bars_of_known_latencies():
    """2,000 requests take 0.1 ms to 200 ms, in even steps."""
    records = [record(time=START + n, ttft_seconds=n / 10_000) for n in range(1, 2001)]
    report = Page(report_of_records(records))
    assert dict(zip(*report.rows[:2], strict=True)) == {
        "": "TTFT",
        "min": "0.1 ms",
        "mean": "100 ms",
        "p50": "100 ms",
        "p75": "150 ms",
        "p90": "180 ms",
        "p95": "190 ms",
        "p99": "198 ms",
        "p99.9": "200 ms",
        "max": "200 ms",
        "Count": "2,000",
    }
    bars = report.all(r"<title>([\d.]+) ms to ([\d.]+) ms: ([\d,]+) request")
    assert sum(int(count) for _, _, count in bars) == 2000
    for start, end, count in bars:  # an edge has three digits, so up to 5 requests either way
        assert int(count) == pytest.approx(10 * (float(end) - float(start)), abs=10)


@pytest.mark.parametrize(("requests", "shown"), [(999, None), (1000, "100 ms"), (3000, "100 ms")])
def test_p999_needs_a_thousand_requests_and_leaves_out_one_in_a_thousand(requests, shown):
    seconds = [5 if n % 1000 == 0 else 0.1 for n in range(requests)]
    records = [record(time=START + n, ttft_seconds=each) for n, each in enumerate(seconds)]
    cells = dict(zip(*Page(report_of_records(records)).rows[:2], strict=True))
    assert (cells.get("p99.9"), cells["max"]) == (shown, "5 s")


def test_a_run_without_streaming_shows_its_duration():
    records = [record(time=START + n, stream=False, duration_seconds=0.5) for n in range(30)]
    report = Page(report_of_records(records))
    assert report.facts["Duration, median"] == "500 ms p95 500 ms, p99 500 ms"
    assert report.plots == ["Duration · number of requests", "Duration"]


def test_a_run_in_which_everything_failed_says_so_and_plots_no_latency():
    report = page_of(run(40, failing=1, errors={NASTY: 40}))
    assert report.facts["Failed requests"] == "100% 40 of 40"
    assert "No request succeeded." in report.text and ["40", NASTY] in report.rows
    assert report.plots == ["Outcomes · share of sent requests"]


def test_a_sweep_labels_its_points_and_explains_them():
    report = Page(page(read_results(RELEASED / "sweep.json")))
    assert report.facts["Load"] == "1, 2, 4 and 8 users"
    assert report.facts["Knee"] == "2 users 110 output tokens/s, TTFT p95 79.6 ms"
    assert set(report.labels[:4]) == {"1 user", "knee: 2 users", "4 users", "8 users"}
    assert [plot.split(" · ")[0] for plot in report.plots[:4]] == [
        "TTFT against throughput",
        "TPOT against throughput",
        "Throughput against load",
        "Energy against latency",
    ]
    assert report.all("The knee is the level .* Ideal is the lowest level")


def test_runs_that_are_no_sweep_are_compared_by_their_distributions():
    other = run(source="b", settings=run().settings | {"input_tokens": 9})
    report = page_of(run(source="a"), other)
    assert report.sections == ["Runs", "Percentiles", "Distributions", "Over time"]
    assert report.all("different workloads") and not page_of(run(), run()).all("different work")


def test_prompts_and_credentials_stay_out_of_the_page():
    settings = {"prompt": "private", "extra": {"api_key": "private"}, "slo": {"ttft": 0.3}}
    report = page_of(run(settings=settings, url="http://user:private@t/?key=private"))
    assert "private" not in report.top and report.facts["SLO"] == "TTFT at most 300 ms"


@pytest.mark.parametrize("value", [None, "<b>", -1, 10**400, [1], {"ttft": "<b>"}])
def test_settings_of_any_type_are_shown_as_text_or_not_at_all(value):
    names = "speed interval stages arrival dataset slo warmup prefix_tokens batch_size"
    for name in names.split():
        report = page_of(run(20, concurrency=None, rate=2, settings={name: value}))
        assert "b" not in report.tags and report.facts["Load"]


def test_a_daemons_records_have_a_small_plot_for_each_probe_with_clock_times():
    report = Page(report_of_records(fleet_records()))
    assert report.plots == [f"t{n:02}/p · TTFT" for n in (7, *range(7), *range(8, 30))]
    assert report.all('"axis-title">(.*?)<') == ["2027-01-15, UTC"] * 30
    assert len(report.all(">08:30</text>")) == 30
    alarm = ["t07/p", "2027-01-15 08:15:00 UTC", "15 min", "TTFT ×3.00", "slower prefill"]
    assert alarm in report.rows
    assert sorted(report.labels) == ["TTFT ×3.00", *["no requests"] * 30]
    assert len(report.all("<polyline")) == 30 * 2 * 2  # p50 and p95, on each side of the gap


def test_a_long_silence_is_a_gap_even_without_the_events():
    records = [each for each in history(HOUR) if not 1000 < each.time - START < 2000]
    report = page_of(*runs_from_records(records))
    assert len(report.all("<polyline")) == 4 and "Latency alarms" not in report.top


def test_an_alarm_is_followed_across_files_and_is_not_lost_without_its_end():
    def event(kind, time, onset):
        about = {"signal": "ttft", "ratio": 2, "cause": "unknown", "evidence": ()}
        return kind(time=time, target="t", probe="p", onset=onset, **about)

    events = RecordedEvents()
    newer = [event(AlarmCleared, 30, 10), event(AlarmRaised, 50, 40), event(AlarmRaised, 80, 70)]
    for file in (newer, [event(AlarmRaised, 20, 10)]):
        assert runs_from_records(file, "plots", events) == []
    periods = [(alarm.event.onset, alarm.end) for alarm in events.alarms("t/p")]
    assert periods == [(10, 30), (40, 70), (70, None)]


@pytest.mark.parametrize("name", ["released/records", "router/busy-host", "recordings/vllm"])
def test_a_report_that_reads_less_of_the_records_shows_the_same(name):
    entries = list(RecordsReader(RELEASED.parent / f"{name}.jsonl.gz"))
    whole, for_plots, for_table = (
        Results(runs=runs_from_records(entries, purpose)) for purpose in ("file", "plots", "table")
    )
    assert page(for_plots) == page(whole)
    assert levels_table(for_table) == levels_table(whole)


def test_the_alarms_in_released_records_are_shown():
    report = Page(report_of_records(RecordsReader(RELEASED / "records.jsonl.gz")))
    assert report.facts["Latency alarms"] == "2 2 open at the end"
    assert {"restart", "TTFT ×3.62"} <= set(report.labels)


async def test_the_terminal_and_markdown_name_the_alarms_in_records(tmp_path):
    recording = RELEASED.parent / "recordings" / "llamacpp.jsonl.gz"
    status, output = await cli("report", recording, "--markdown", tmp_path / "report.md")
    assert status == 0
    for text in (output, (tmp_path / "report.md").read_text()):
        assert "default: 7 latency alarms, 0 open at the end. The latest one: TPOT ×1.82" in text
    _, output = await cli("report", RELEASED / "records.jsonl.gz")
    assert "sim/steady: 1 latency alarm, 1 open at the end. The latest open one: TTFT" in output
    assert "llama/short:" not in output


def test_only_the_first_hundred_runs_are_plotted_and_the_page_says_so():
    short = run(5)
    report = page_of(*(replace(short, source=str(n)) for n in range(101)))
    assert sum(row[0] == "100: 1 user" for row in report.rows) == 4
    assert "Only the first 100 of 101 runs are plotted one by one." in report.text
