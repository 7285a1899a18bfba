import json

import pytest

from benchd.core.errors import UserError
from benchd.core.events import AlarmSettings, Removed, Started
from benchd.export.jsonl import encode_line
from benchd.results.records_file import RecordsReader
from tests.helpers import cli
from tests.histories import HOUR, START, history, step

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
