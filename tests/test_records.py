import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from benchd.core.events import AlarmSettings, Event
from benchd.core.runs import RunEnding, RunSetup
from benchd.export.jsonl import RecordFile, encode_line
from benchd.export.outputs import Outputs
from benchd.results.records_file import RecordsReader
from tests import helpers
from tests.helpers import cli, read_lines, record
from tests.histories import HOUR, history, step
from tests.test_prometheus import DETAIL


def test_a_line_has_its_version_and_neither_prompt_nor_unknowns():
    line = encode_line(record(ttft_seconds=0.112, in_flight=0, late=False, detail=DETAIL))
    assert json.loads(line) == {
        "v": 1,
        "time": 1e9,
        "target": "t",
        "probe": "p",
        "outcome": "ok",
        "ttft_seconds": 0.112,
        "in_flight": 0,
        "late": False,
    }


def test_a_torn_line_does_not_spoil_the_next(tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_bytes(b'{"v":1,"ti')
    file = RecordFile(path, append=True)
    file.add(record())
    file.close()
    assert path.read_bytes() == b'{"v":1,"ti\n' + encode_line(record())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_what_a_full_disk_loses_is_counted(caplog):
    file = RecordFile(Path("/dev/full"), append=True)
    for _ in range(3):
        file.add(record())
    file.close()
    assert file.dropped() == 3 and len(caplog.records) == 1


def write(path, entries, limit=100_000):
    file = RecordFile(path, append=True, limit=limit)
    for entry in entries:
        file.add(entry)
    file.close()
    assert file.dropped() == 0


def times(folder):
    """Of the requests, from the oldest file to the newest."""
    files = sorted(folder.iterdir(), reverse=True)
    return [x["time"] for path in files for x in read_lines(path) if "kind" not in x]


def test_files_rotate_within_the_limit_and_each_stands_alone(tmp_path):
    def event(target, what, **more):
        return helpers.event(what, target=target, **more)

    opening = [
        event("t", "started", settings=AlarmSettings(1)),
        event("t", "detected", backend="vllm"),
    ]
    gone = [event("gone", "detected", backend="tgi"), event("gone", "removed")]
    write(tmp_path / "r.jsonl", [*opening, *gone, *(record(time=n) for n in range(5000))])
    files = sorted(tmp_path.iterdir())
    assert [path.name for path in files] == ["r.jsonl", *(f"r.jsonl.{n}" for n in (1, 2, 3, 4))]
    assert 79_000 < sum(path.stat().st_size for path in files) <= 100_000
    assert (kept := times(tmp_path)) == list(range(kept[0], 5000))
    for path in files:
        assert [entry for entry in RecordsReader(path) if isinstance(entry, Event)] == opening


def test_a_rotation_that_was_cut_short_costs_no_further_file(tmp_path):
    write(path := tmp_path / "r.jsonl", (record(time=n) for n in range(2000)))
    for number in (3, 2):  # as a kill would leave it
        Path(f"{path}.{number}").replace(f"{path}.{number + 1}")
    before = times(tmp_path)
    write(path, (record(time=n) for n in range(2000, 2300)))
    assert times(tmp_path) == [*before, *range(2000, 2300)] and len(list(tmp_path.iterdir())) == 5


async def test_a_file_that_is_deleted_is_made_anew(tmp_path):
    file = RecordFile(path := tmp_path / "r.jsonl", append=True, limit=100_000)
    path.unlink()
    file.add(record())
    file.close()
    assert path.read_bytes() == encode_line(record())


async def test_replay_takes_rotated_files_as_a_shell_lists_them(tmp_path):
    write(tmp_path / "r.jsonl", history(2 * HOUR, 1, step(2, HOUR)), limit=1_200_000)
    files = sorted(tmp_path.iterdir())
    assert len(files) >= 3
    status, output = await cli("replay", *files)
    assert status == 1 and "1 alarm in" in output and "still up at the end" in output


def test_a_dash_is_standard_output_and_is_never_rotated(tmp_path, monkeypatch, capfdbinary):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-").write_bytes(b"another program's file")
    entries = [record(time=n) for n in range(2000)]
    write(Path("-"), entries)
    os.write(1, b"still open")
    assert capfdbinary.readouterr().out == b"".join(map(encode_line, entries)) + b"still open"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"another program's file"]


async def test_the_daemon_writes_only_records_to_standard_output(server, tmp_path):
    run = "run", "--target", server.url, "--rate=50", "--listen=127.0.0.1:0", "--records", "-"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "benchd", *run, stdout=asyncio.subprocess.PIPE, cwd=tmp_path
    )
    try:
        async with asyncio.timeout(60):
            while json.loads(await process.stdout.readline()).get("outcome") != "ok":
                pass
    finally:
        process.kill()
        await process.communicate()
    assert not (tmp_path / "-").exists()


async def test_the_events_of_a_run_reach_the_file_and_change_no_metric(tmp_path, monkeypatch):
    def metrics():
        return [(family.name, list(family.points)) for family in outputs.families()]

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{helpers.free_port()}")
    outputs = Outputs(path := tmp_path / "r.jsonl", append=False)
    before = metrics()
    events = [
        helpers.event("run_started", probe="p", setup=RunSetup(benchd_version="1", url="u")),
        helpers.event("window_started", probe="p"),
        helpers.event("run_ended", probe="p", ending=RunEnding(elapsed_seconds=1)),
    ]
    for event in events:
        outputs.emit(event)
    assert metrics() == before
    await outputs.close(flush_otlp=False)
    assert path.read_bytes() == b"".join(map(encode_line, events))
