"""Several processes share the targets, or one run."""

import json
import random
import re
import statistics
import time
from collections import Counter
from itertools import islice, pairwise

import msgspec
import pytest
from msgspec.structs import replace
from pytest import approx

from benchd.config.probe import ProbeConfig
from benchd.config.shard import Shard
from benchd.core.errors import UserError
from benchd.core.record import Outcome
from benchd.core.runs import Split
from benchd.load.runner import Runner
from benchd.load.schedule import arrivals, shard_requests
from benchd.results.builder import merge_shards
from benchd.results.report.notes import notes_on
from benchd.results.summary import Summary
from tests.helpers import bench, cli, ended, in_virtual_time, read_lines, record, started
from tests.test_runner import FakeProbe


def owner(name, count):
    [number] = [number for number in range(count) if Shard(number, count).owns(name)]
    return number


def test_groups_spread_evenly_and_a_new_shard_moves_only_its_share():
    names = [f"model-{n}" for n in range(1000)]
    assert all(200 < count < 300 for count in Counter(owner(name, 4) for name in names).values())
    assert {owner(name, 5) for name in names if owner(name, 4) != owner(name, 5)} == {4}
    # Baselines lie on a shard's own disk, so no release may change this.
    assert [owner(name, 3) for name in names[:8]] == [2, 0, 2, 2, 2, 1, 1, 1]


def together(seconds, **probe):
    config = ProbeConfig(**probe)
    each = (arrivals(config, random.Random(n), False, Shard(n, 3)) for n in range(3))
    return sorted(at for times in each for at in islice(times, 50_000) if at < seconds)


@pytest.mark.parametrize(
    "probe",
    [
        {"rate": 9},
        {"rate": 9, "arrival": "steady"},
        {"rate": 9, "burstiness": 0.3},
        {"stages": "1..20:50s", "arrival": "steady"},
    ],
)
def test_shards_take_turns_on_one_schedule(probe):
    whole = islice(arrivals(ProbeConfig(**probe), random.Random(0), False), 5000)
    assert together(100, **probe) == [at for at in whole if at < 100]


def test_a_shards_poisson_arrivals_are_poisson_by_themselves():
    own = islice(arrivals(ProbeConfig(rate=60), random.Random(), False, Shard(1, 3)), 10_000)
    gaps = [b - a for a, b in pairwise(own)]
    assert statistics.mean(gaps) == approx(1 / 20, rel=0.03)
    assert statistics.stdev(gaps) == approx(1 / 20, rel=0.05)


def test_a_count_is_shared_so_that_all_end_together():
    closed, poisson, shards = (
        ProbeConfig(concurrency=3),
        ProbeConfig(rate=30),
        [Shard(n, 2) for n in (0, 1)],
    )
    assert [shard_requests(closed, 120, shard) for shard in shards] == [80, 40]
    sent = [
        at
        for s in shards
        for at in islice(arrivals(poisson, None, False, s), shard_requests(poisson, 150, s))
    ]
    assert sorted(sent) == list(islice(arrivals(poisson, random.Random(0), False), 150))


def test_a_steady_run_ends_one_gap_after_the_last_of_any_shard():
    async def ends(shard):
        runner = Runner(FakeProbe(rate=10, arrival="steady"), lambda: print, shard=shard)
        runner.stop_after(10)
        await runner.run()
        return runner.next_due

    assert max(in_virtual_time(ends(Shard(n, 4))) for n in range(4)) == approx(4)


@pytest.fixture
async def split(server):
    """Three uneven shards of 100 s, and the summary of one process that saw all their requests."""
    template, _ = await bench(server.url)
    rng, whole, shards = random.Random(1), Summary(), []
    for number, count in enumerate((100, 700, 2000)):
        own = Summary()
        for place in range(count):
            outcome = rng.choices([Outcome.OK, Outcome.TIMEOUT, Outcome.OVERLOADED], [30, 1, 2])[0]
            ttft = rng.lognormvariate(-number, 1)
            fields = {
                "ttft_seconds": ttft,
                "good": outcome == "ok" and ttft < 1,
                "output_tokens": 5,
            }
            for summary in (own, whole):
                summary.add(record(outcome=outcome, **fields), 100 * place / count)
        shards.append(
            replace(template, time=1e9, split=Split(3, number, None), **own.measured(100))
        )
    return shards, replace(template, **whole.measured(100))


def test_shards_merge_exactly(split):
    shards, whole = split
    [run] = merge_shards(reversed(shards))
    for name in ("requests", "good_fraction", "output_tokens_per_second", "ttft_seconds"):
        assert getattr(run, name) == getattr(whole, name)
    assert run.histograms["ttft_seconds"].counts == whole.histograms["ttft_seconds"].counts
    assert sum(w.requests for w in run.windows) == 2800 and 20 <= len(run.windows) <= 40
    assert run.split == Split(3, None, None, 1.0) and merge_shards([run]) == [run]


def test_shards_that_ran_apart_do_not_add_up_their_rates(split):
    shards, whole = split
    [run] = merge_shards(replace(each, time=each.time + 25 * n) for n, each in enumerate(shards))
    assert run.requests_per_second == approx(whole.requests_per_second * 100 / 150)
    assert any("together for only 33%" in note for note in notes_on(run))


def test_a_missing_or_doubled_shard_is_refused(split):
    first, second, third = split[0]
    for runs, problem in (
        ([first, third], "1/3 is missing"),
        (
            [first, second, replace(third, server_version="2")],
            "different servers: m on openai and m on openai 2",
        ),
        ([first, second, second, third], "1/3 is given twice"),
        (
            [first, second, replace(third, settings={"rate": 1})],
            "2/3 is missing, or ran with other",
        ),
    ):
        with pytest.raises(UserError, match=problem):
            merge_shards(runs)


@pytest.mark.parametrize("load", ["--concurrency=3", "--rate=100"])
async def test_a_split_run_as_a_user_makes_it(server, tmp_path, load):
    rows = "".join(json.dumps({"prompt": f"row {n}"}) + "\n" for n in range(200))
    (tmp_path / "rows.jsonl").write_text(rows)
    start = time.time() + 2
    run = "bench", server.url, load, "--requests=101", "--dataset=rows.jsonl", "--repeat"

    def shard(n):
        own = f"--shard={n}/2", f"--json={n}.json", f"--records={n}.jsonl"
        return started(*run, *own, f"--start-at={start}", cwd=tmp_path)

    async with shard(0) as first, shard(1) as second:
        assert "only shard 0/2" in (await ended(first))[1] and (await ended(second))[0] == 0
    assert len({request.prompt for request in server.measured}) == len(server.measured) == 101
    assert (await cli("report", "0.json", "1.json", "--json=all.json", cwd=tmp_path))[0] == 0
    [whole] = msgspec.json.decode((tmp_path / "all.json").read_bytes())["runs"]
    lines = [x for n in (0, 1) for x in read_lines(tmp_path / f"{n}.jsonl") if "kind" not in x]
    assert whole["requests"]["ok"] == 101 and min(line["time"] for line in lines) >= start - 0.01
    ttfts = sorted(line["ttft_seconds"] for line in lines if "ttft_seconds" in line)
    assert whole["ttft_seconds"]["p50"] == approx(ttfts[(len(ttfts) - 1) // 2], rel=2e-4)
    _, output = await cli("compare", "all.json", "all.json", cwd=tmp_path)
    assert re.search(r"TTFT median .* 1\.00 ", output) and "FAIL" not in output
    status, output = await cli("compare", "all.json", "0.json", cwd=tmp_path)
    assert status == 2 and "shard 1/2 is missing" in output


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ([], "need a rate, or a --concurrency of 2"),
        (["--extra=a=" + "[" * 5000], "nested too deeply"),
        (["--rate=1", "--requests=1"], "need --requests of 2"),
        (["--rate=1", "--energy=nvml"], "no shard sees the whole run"),
        (["--rate=1", "--start-at=2027-01-01T00:00"], "must be Unix seconds"),
        (["--rate=1", "--start-at=1798760000000"], "within a day"),
    ],
)
async def test_mistakes(flags, error):
    status, output = await cli("bench", "127.0.0.1:1", "--shard=0/2", *flags)
    assert status == 2 and error in output
