import itertools
import json
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.replay import part_of, replay, replay_numbered
from benchd.cli.replay_workers import ONE_PROCESS
from benchd.core.errors import UserError
from benchd.core.events import AlarmSettings, Removed, Started
from benchd.export.jsonl import encode_line
from benchd.results.records_file import RecordsReader
from tests.helpers import cli
from tests.histories import HOUR, START, eventful_fleet, history, merged, step

LINE = b'{"time":1,"target":"t","probe":"p","outcome":"ok","ttft_seconds":null,"new":1}\n'


@pytest.mark.parametrize(("seconds", "factor", "status"), [(300, 1, 3), (HOUR, 1, 0), (HOUR, 3, 1)])
async def test_replay(tmp_path, seconds, factor, status):
    records, result = tmp_path / "records.jsonl", tmp_path / "alarms.json"
    records.write_bytes(b"".join(map(encode_line, history(seconds, 1, step(factor, 1800)))))
    assert (await cli("replay", records, "--json", result))[0] == status
    found = json.loads(result.read_text())
    assert found["v"] == 1 and len(found["alarms"]) == (status == 1)
    for alarm in found["alarms"]:
        assert (alarm["target"], alarm["probe"], alarm["signal"]) == ("t", "p", "ttft")
        assert (alarm["cleared_at"], alarm["cause"]) == (None, "unknown")
        assert START + 1780 < alarm["onset"] < alarm["raised_at"] and 2.5 < alarm["ratio"] < 3.5


@pytest.mark.parametrize(
    ("settings", "period"),
    [
        (None, "10 minutes"),
        (AlarmSettings(30, 120), "60 minutes"),
        (AlarmSettings(5, 16), "80 seconds"),
    ],
)
async def test_too_little_data_names_the_recorded_learning_period(tmp_path, settings, period):
    entries = [
        Started(time=START, target="t", settings=settings),
        *history(30, group="g"),
        Removed(time=START + 30, target="t", probe="p"),
        Removed(time=START + 30, target="t"),
    ]
    (records := tmp_path / "records.jsonl").write_bytes(b"".join(map(encode_line, entries)))
    status, output = await cli("replay", records)
    assert status == 3 and f"Learning takes {period} of" in output


def test_files_as_they_come(tmp_path):
    path = tmp_path / "records.jsonl"
    future = b'{"v":1,"kind":"other"}\n'
    path.write_bytes(
        b"\xef\xbb\xbf" + LINE.replace(b"\n", b"\r\n\r\n") + LINE[:30] + b"\n" + future + LINE
    )
    records = RecordsReader(path)
    assert len(list(records)) == 2 and "1 unreadable line, the first at" in records.warning
    assert ".jsonl:3" in records.warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"time,target\n1,t\n", "found no records, which are one JSON object per line"),
        (b'{"v":2}\n', "from a newer benchd"),
        (b"x" * (2 << 20), "over the limit"),
    ],
    ids=range(3),
)
def test_what_is_not_records_is_refused(tmp_path, content, message):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(RecordsReader(path))


def saved(folder, entries):
    (path := folder / "records.jsonl").write_bytes(b"".join(map(encode_line, entries)) + b"torn")
    return path


@pytest.mark.parametrize("parts", [2, 3])
def test_the_parts_of_a_fleet_find_the_alarms_of_the_whole(parts):
    entries = list(eventful_fleet(3400))
    found = [
        replay_numbered(part_of(entries, part, parts), RegressionDetector())
        for part in range(parts)
    ]
    in_order = sorted(itertools.chain(*found), key=lambda numbered: numbered[0])
    assert [alarm for _, alarm in in_order] == replay(entries) and sum(map(bool, found)) > 1


@pytest.mark.parametrize("moves", [False, True])
async def test_workers_print_what_one_process_does(tmp_path, moves):
    lives = [history(1500, n, step(3, 1200 - 100 * n), target=f"t{n}") for n in range(3)]
    entries = [replace(each, group="g") if each.target == "t0" else each for each in merged(*lives)]
    entries += [
        replace(entries[-1], target="t1", group="g"),
        replace(entries[-1], target="t2", group="g"),
    ] * moves
    status, alone = await cli("replay", path := saved(tmp_path, entries))
    assert status == 1 and "3 alarms in" in alone and "1 unreadable line" in alone
    status, shared = await cli("replay", path, "--workers=3")
    assert status == 1 and shared.replace(f"Warning: {ONE_PROCESS}\n", "") == alone
    assert (ONE_PROCESS in shared) == moves


async def test_workers_report_a_bad_file_once_and_refuse_a_pipe(tmp_path):
    (path := tmp_path / "records").write_bytes(b'{"v":2}\n')
    assert await cli("replay", path, "--workers=2") == await cli("replay", path)
    os.mkfifo(pipe := tmp_path / "pipe")
    status, output = await cli("replay", pipe, "--workers=2")
    assert status == 2 and "save it as a file first" in output


def test_replay_and_report_start_without_the_code_for_configuration_and_load() -> None:
    code = "import sys, benchd.cli.replay, benchd.cli.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "benchd.results.records_file" in loaded
    assert not {"asyncio", "yaml", "benchd.config.probe"} & set(loaded)
