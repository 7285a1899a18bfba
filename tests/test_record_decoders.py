"""The one-pass decoders must agree with the reader's general path on every line."""

import gzip
import json
from pathlib import Path

import msgspec
import pytest

from benchd.core.errors import UserError
from benchd.core.events import Skipped
from benchd.core.record import SkipReason
from benchd.core.samples import GpuState, Sample
from benchd.export.jsonl import encode_line
from benchd.results import records_file
from benchd.results.record_decoders import DECODERS, PREFIX_BYTES, decode_request
from benchd.results.records_file import BLOCK_BYTES, MAX_LINE_CHARS, RecordsReader
from tests.helpers import record

RECORDINGS = sorted((Path(__file__).parent / "data").glob("*/*.jsonl.gz"))
ODD_NUMBERS = (0, 0.0, -0.0, -1, 1, 2, 1e-9, 1e-31, 1e11, 2e11, 10**12, 10**19, 1e19)
ODD_VALUES = (*ODD_NUMBERS, "1", None, True, {}, [])


def read(path, **options):
    reader = RecordsReader(path, **options)
    try:
        return list(reader), reader.requests, reader.warning
    except UserError as error:
        return str(error)


def read_in_general(path, monkeypatch):
    def refuse(_):
        raise msgspec.DecodeError

    with monkeypatch.context() as patch:
        patch.setattr(records_file, "DECODERS", {})
        patch.setattr(records_file, "decode_request", refuse)
        return read(path)


def spoiled(value):
    """Copies of a decoded line, in each of which one value is odd."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key in (*value, "kind", "detail", "unknown"):
            yield from (value | {key: each} for each in spoiled(value.get(key)))
    elif isinstance(value, list) and value:
        yield from ([each] for each in spoiled(value[0]))


def ordinary_lines():
    """The longest of each kind that the decoders take."""
    gpu = GpuState(uuid="g", targets=("t",), power_watts=90.0, step_seconds=1.0)
    lines = [
        encode_line(Sample(time=1, source="energy", targets=("t",), gpus=(gpu,))),
        encode_line(Skipped(time=1, target="t", probe="p", reason=SkipReason.LATE, count=2)),
    ]
    for path in RECORDINGS:
        lines += gzip.decompress(path.read_bytes()).splitlines()[:300]
    by_kind = {}
    for line in sorted(lines, key=len):
        fields = json.loads(line)
        if fields.get("event") in (None, "skipped", "conversation_ended"):
            by_kind[fields.get("kind"), fields.get("event"), fields.get("source")] = line
    return by_kind


def test_ordinary_lines_of_every_kind_are_decoded_in_one_pass():
    lines = ordinary_lines()
    assert len(lines) == 6
    for line in lines.values():
        entry = DECODERS.get(line[:PREFIX_BYTES], decode_request)(line)
        assert json.loads(encode_line(entry)) == json.loads(line)


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_real_recordings_read_the_same_either_way(path, monkeypatch):
    assert read(path) == read_in_general(path, monkeypatch)


def test_odd_values_read_the_same_either_way(tmp_path, monkeypatch):
    copies = [each for line in ordinary_lines().values() for each in spoiled(json.loads(line))]
    lines = [msgspec.json.encode(each) for each in copies]
    newer = [line for line in lines if line.startswith((b'{"v":2', b'{"v":10', b'{"v":1e1'))]
    (path := tmp_path / "r").write_bytes(b"\n".join(line for line in lines if line not in newer))
    entries, _, warning = found = read(path)
    assert found == read_in_general(path, monkeypatch) and len(entries) > 500 and warning
    path.write_bytes(newer[0])
    assert "from a newer benchd" in read(path)


def test_skimming_samples_loses_no_other_entry_and_counts_torn_lines(tmp_path):
    request = encode_line(record())
    sample = encode_line(Sample(time=1, source="server", targets=("t",)))
    deep = sample[:-2] + b',"unknown":' + b"[" * 100_000 + b"]" * 100_000 + b"}\n"
    lines = [sample, request, sample[:30] + request, sample[:30] + b"\n", deep, sample, request]
    (path := tmp_path / "r").write_bytes(b"".join(lines))
    entries, requests, warning = read(path, needs_samples=False)
    assert entries == [record()] * 2 and (requests, warning) == read(path)[1:]
    assert f"3 unreadable lines, the first at {path}:3:" in warning


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_lines_are_numbered_wherever_a_block_ends(tmp_path, end, pack):
    line = encode_line(record()).strip()
    for length in range(BLOCK_BYTES - 3, BLOCK_BYTES + 5):
        (path := tmp_path / "r").write_bytes(pack(end.join([line.ljust(length), line, b"torn"])))
        entries, _, warning = read(path)
        assert entries == [record()] * 2 and f"1 unreadable line, the first at {path}:3:" in warning


def test_the_limit_of_a_line_counts_characters_and_bad_bytes_are_replaced(tmp_path):
    room = MAX_LINE_CHARS - len(encode_line(record(error="")))
    (path := tmp_path / "r").write_bytes(encode_line(record(error="é" * (room - 1))))
    assert read(path)[1:] == (1, None)
    path.write_bytes(encode_line(record(error="é" * room)))
    assert "over the limit of 1 MiB" in read(path)
    path.write_bytes(encode_line(record(error="?")).replace(b"?", b"\xff"))
    assert read(path)[0] == [record(error="\ufffd")]
