import json
from pathlib import Path

import pytest

from benchd.export.jsonl import RecordFile, encode_line
from tests.helpers import record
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
