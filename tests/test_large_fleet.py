"""What lets one daemon run thousands of probes. benchmarks/scale.py measures the result."""

import asyncio
import gc
import json
import weakref
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchd.alarm.blocks import Block, Controls
from benchd.alarm.floats import rounded
from benchd.alarm.recent_blocks import KEPT_BLOCKS, RecentBlocks
from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.config.target import EnergyConfig, TargetConfig
from benchd.core import time_slices
from benchd.core.events import Removed
from benchd.core.record import Outcome, Record
from benchd.core.samples import ServerState
from benchd.core.wakeup import Wakeup
from benchd.daemon import garbage, timers
from benchd.daemon.probe_state import Observed, probe_state
from benchd.daemon.request_history import RequestHistory
from benchd.daemon.slow_burn import SlowBurn
from benchd.daemon.state import State, StateDirectory, decode_state, encode_state
from benchd.export import prometheus
from benchd.export.families import Buckets, Lazy
from benchd.export.metrics import Metrics
from benchd.load.redetection import LEAST_GAP, DetectionTurns
from benchd.load.target import Target
from benchd.scrape.page import ScrapedValue
from benchd.scrape.scraper import PAGES_PER_ROUND, Scraper
from benchd.scrape.server_metrics import RestartDetector
from benchd.scrape.sources import PollResult
from tests.daemons import probed
from tests.helpers import LoopClock, eventually, free_port, get, in_virtual_time, record, total
from tests.histories import eventful_fleet

logs = st.floats(-70, 45).map(rounded)
controls = st.builds(Controls, *[st.none() | logs] * 3)
counts = st.integers(1, 2048), st.integers(0, 2048), st.integers(0, 10**9)
shares = st.floats(0, 1).map(rounded)


@given(st.builds(Block, st.floats(0, 1e11), logs, logs, shares, *counts, controls))
def test_a_packed_block_is_the_same_block(block):
    recent = RecentBlocks.of([Block(n, 0.0, 0.0, 0.0) for n in range(KEPT_BLOCKS)] + [block])
    assert recent.from_end(1) == block and recent.last(1) == [block]
    assert recent.starts() == [*range(1, KEPT_BLOCKS), block.start]
    assert recent.log_latencies(2) == [0, block.log_latency]


def test_a_state_that_changes_while_it_is_saved_opens_and_goes_on():
    state, entries, saves = State(), iter(eventful_fleet(4000)), 0
    while chunk := [entry for _, entry in zip(range(150), entries, strict=False)]:
        pieces = []
        for piece in encode_state(state):
            pieces.append(piece)
            for entry in chunk[:10]:
                state.detector.add(entry)
            del chunk[:10]
        state, saves = decode_state(b"".join(pieces)), saves + 1
        for entry in chunk:
            state.detector.add(entry)
        for target in state.detector.targets.values():
            assert all(p.workload_key in state.detector.workloads for p in target.probes.values())
    assert saves > 50 and state.detector.has_any_baseline()


def test_a_state_file_that_was_indented_still_opens(tmp_path):
    folder, state, file = StateDirectory(tmp_path), State(), tmp_path / "state.json"
    for entry in eventful_fleet(300):
        state.detector.add(entry)
    folder.save(encode_state(state))
    file.write_text(file.read_text().replace(',"', ',\n  "'))
    assert folder.load() == state and not folder.damaged()


async def test_other_tasks_run_between_slices(monkeypatch):
    monkeypatch.setattr(time_slices, "SLICE_SECONDS", 0)
    monkeypatch.setattr(time_slices, "LEAST_SHARE", 0)
    order = []

    async def work(name):
        await time_slices.complete(order.append(name) for _ in range(3))

    await asyncio.gather(work("a"), work("b"))
    assert order == [*"ababab"]
    chunks = time_slices.chunks_of([b"a", b"", b"bc", b"d"], 2)
    assert [chunk async for chunk in chunks] == [b"abc", b"d"]


def test_a_lazy_list_computes_each_item_once_and_only_when_it_is_read():
    computed = []
    lazy = Lazy(computed.append(n) or n for n in range(3))
    first = iter(lazy)
    assert next(first) == 0 and computed == [0]
    assert list(lazy) == [0, 1, 2] and list(first) == [1, 2]
    assert list(lazy.draining()) == computed == [0, 1, 2]


def test_a_probes_series_agree_though_requests_end_and_targets_go_during_the_scrape():
    metrics = Metrics()
    for name in "abc":
        metrics.add_probe(TargetConfig(url="http://host", name=name), "p", int)
    request = Record(time=0, target="a", probe="p", outcome=Outcome.OK, good=True, lag_seconds=0.1)
    metrics.add(request)
    page = []
    for number, piece in enumerate(prometheus.render(metrics.families(), "")[1]):
        page.append(piece.decode())
        metrics.add(request)
        if number == 2:
            metrics.add(Removed(time=0, target="b", probe="p"))
            metrics.add(Removed(time=0, target="b"))
    for name in ("requests_total", "good_requests_total", "schedule_lag_seconds_count"):
        assert total("".join(page), f"benchd_{name}", target="a") == 1


def test_a_sampled_stream_counts_for_those_that_it_stands_for():
    buckets = Buckets((1.0, 2.0))
    buckets.add_all([0.5, 0.5, 1.5], weight=4)
    snapshot = buckets.snapshot()
    buckets.add(0.5)
    assert (snapshot.counts, snapshot.sum) == ([8, 4, 0], 10)


def test_a_large_fleet_gets_a_full_collection_only_when_its_memory_has_grown():
    full = garbage.FullCollections()
    assert full.is_due(garbage.FEW_PROBES, 1000)
    assert not full.is_due(1000, 100_000) and not full.is_due(1000, 120_000)
    assert not full.is_due(2000, 200_000)
    assert full.is_due(1900, 260_000)  # as when targets that have left were never freed
    full.note_collected(1900, 255_000)
    assert not full.is_due(1900, 260_000)


@pytest.mark.parametrize(("probes", "left"), [(50, 1000), (49, 0)])
async def test_cancelled_timers_are_swept_only_if_they_outgrow_the_fleet(probes, left):
    """This fails with a Python whose event loop keeps its timers in another way."""
    loop = asyncio.get_running_loop()
    for _ in range(1000 - len(loop._scheduled) - 1):
        loop.call_later(3600, int).cancel()
    first = loop.call_later(1800, int)
    timers.postpone_rebuild(loop, probes)
    await asyncio.sleep(0)
    assert len(loop._scheduled) == pytest.approx(left, abs=5)
    first.cancel()


async def test_a_reload_keeps_no_second_copy_of_an_unchanged_target(daemon, server):
    kept = probed("kept-by-reload", server.url)
    async with daemon(targets=[kept]) as live:
        await live.reload(targets=[kept, probed("new", server.url)])
        gc.collect()
        names = [each.name for each in gc.get_objects() if type(each) is TargetConfig]
        assert names.count(kept["name"]) == 1


def test_a_note_is_shown_while_it_is_on_over_a_quarter_of_the_last_requests():
    history, shown = RequestHistory(ProbeConfig(name="p"), SlowBurn(), 0.0), []
    for now, is_buffered in enumerate([False] * 20 + [True] * 6 + [False] * 20):
        history.add(record(buffered=is_buffered), now)
        shown.append(bool(history.recent(now).notes))
    assert shown == [False] * 25 + [True] * 15 + [False] * 6


async def test_a_failed_detection_does_not_keep_its_frames():
    target = Target(TargetConfig(url=f"http://127.0.0.1:{free_port()}"))
    await target.detect()
    assert "cannot connect" in target.problem.message
    problem = weakref.ref(target.problem)
    gc.disable()
    try:
        await target.detect()
        assert problem() is None
    finally:
        gc.enable()


async def test_a_wakeup_stays_set_until_it_is_taken():
    wakeup = Wakeup()
    wakeup.set()
    assert await wakeup.take(0) and not await wakeup.take(0.001)
    asyncio.get_running_loop().call_soon(wakeup.set)
    assert await wakeup.take(60)


def test_detections_that_fall_due_together_take_turns():
    async def times():
        turns, loop = DetectionTurns(), asyncio.get_running_loop()
        began = loop.time()

        async def detect():
            await turns.wait()
            return loop.time() - began

        return await asyncio.gather(*(detect() for _ in range(3)))

    assert in_virtual_time(times()) == pytest.approx([0, LEAST_GAP, 2 * LEAST_GAP], abs=1e-6)


def test_a_probe_that_waits_for_its_turn_to_start_is_not_silent():
    probe = ProbeConfig(name="p", timeout=1.0)
    history = RequestHistory(probe, SlowBurn(), 0.0)
    history.expect_start(50.0)
    states = [probe_state(probe, Observed(history.recent(now), {})).state for now in (55, 70)]
    assert states == ["starting", "silent"]


def test_the_pages_of_many_servers_take_turns_unless_energy_needs_them():
    polls = Counter()

    class Page:
        def __init__(self, endpoint):
            self.name = endpoint.address.host

        def printable(self, text):
            return text

        async def poll(self):
            polls[self.name] += 1
            return PollResult([], {"vllm:num_requests_running": [ScrapedValue({}, 0.0)]})

    async def scrape(rounds):
        configs = [TargetConfig(url=f"http://10.0.{n // 250}.{n % 250}:8000") for n in range(300)]
        configs.append(
            TargetConfig(url="http://10.1.0.1", energy=EnergyConfig(source="http://10.1.0.2"))
        )
        targets = [Target(config) for config in configs]
        for target in targets:
            target.server = Server("vllm", "m")
        scraper = Scraper(targets, lambda _: None, LoopClock(), open_source=Page)
        task = asyncio.create_task(scraper.run())
        await asyncio.sleep(rounds - 0.001)
        task.cancel()

    in_virtual_time(scrape(rounds=6))
    assert polls.pop("10.1.0.1") == polls.pop("10.1.0.2") == 6
    assert Counter(polls.values()) == {6 * PAGES_PER_ROUND // 300: 300}


def test_replicas_behind_one_address_are_noticed_though_pages_take_turns():
    detector = RestartDetector()
    for read in range(8):
        detector.restarted(ServerState(requests=[500, 100][read % 2]), 15.0 * read)
    assert detector.several_replicas(15.0 * 7)


async def test_the_answers_about_many_probes_are_whole(daemon, server):
    names = [f"t{number}" for number in range(60)]
    targets = [probed(name, server.url, interval="1s") for name in names]
    async with daemon(tuning={"detect_every": 30}, targets=targets) as live:
        await live.order("/api/pause", target="t7")

        async def have_all_started():
            return not (await live.status())["counts"]["starting"]

        await eventually(have_all_started)
        status = await live.status()
        assert sorted(probe["target"] for probe in status["probes"]) == sorted(names)
        assert status["probes"][0]["target"] == "t7" and status["counts"]["paused"] == 1
        assert all(isinstance(probe["ttft"], list) for probe in status["probes"])

        async def has_history():
            view = json.loads((await get(f"{live.url}/api/history?since=1h"))[1])
            return sorted(probe["target"] for probe in view["probes"]) == sorted(names)

        await live.reload(targets=targets[:1])  # which closes the others' intervals
        await get(f"{live.url}/api/history?target=t0&probe=default")
        await eventually(has_history)
        assert [probe["target"] for probe in (await live.status())["probes"]] == ["t0"]
