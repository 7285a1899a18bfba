import csv
from html.parser import HTMLParser

from benchd.core.runs import Energy, PlanRow
from benchd.export.jsonl import encode_line
from benchd.results.scaling import with_scaling
from tests.helpers import cli
from tests.histories import history
from tests.runs import run, saved

NASTY = '=1+1|<script>"</td>'


def level(users, joules, **more):
    row = PlanRow("image", {"x": NASTY}, 300, NASTY, f"{NASTY} {users}")
    energy = Energy(gpus=["a"], basis="server", joules_per_output_token=joules, idle_watts=1)
    return run(120, users, concurrency=users, model=NASTY, row=row, energy=energy, **more)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text.append(data)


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

    page = Page((tmp_path / "out.html").read_text())
    assert "script" not in page.tags and page.tags.count("figure") == 5
    assert f"cheapest: {NASTY} 2" in page.text and "Measured against ideal (dashed)" in page.text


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
