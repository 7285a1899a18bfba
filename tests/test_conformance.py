"""`check --deep` against a simulator that is sound, and one with each flaw."""

import contextlib

import pytest

from benchd.config.target import TargetConfig
from benchd.experiment.conformance import check_conformance
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.simulator.engine import Settings, SimulatedEngine
from benchd.simulator.server import application
from benchd.transport.listener import serving
from tests.helpers import cli

QUICK = {"base_ms": 0, "prefill_ms": 0, "decode_ms": 2}
FLAWS = {
    "none": None,
    "disagree": "Streaming and non-streaming agree",
    "ignore_stop": "Stop words stop",
    "overrun": "The length limit holds",
    "echo": "The prompt is not echoed",
    "miscount": "Reported counts match",
    "frozen_counters": "The metrics count what was sent",
    "accept_any_length": "An over-long prompt is refused",
    "ignore_cancel": "A cancelled request frees its slot",
}


@contextlib.asynccontextmanager
async def simulator(**settings):
    async with serving(
        application(SimulatedEngine(Settings(**QUICK | settings))), "127.0.0.1", 0
    ) as at:
        yield str(at)


@pytest.mark.parametrize("flaw", FLAWS)
async def test_each_flaw_fails_its_own_check(flaw):
    async with simulator(flaw=flaw) as url:
        target = Target(TargetConfig(url=url))
        await target.detect()
        findings = await check_conformance(target, target.server, StallMonitor(), read_every=0.05)
    results = {finding.behaviour: finding.result for finding in findings}
    expected = dict.fromkeys(filter(None, FLAWS.values()), "pass")
    failing = [FLAWS[flaw], FLAWS["frozen_counters"] if flaw == "miscount" else None]
    assert results == expected | dict.fromkeys(filter(None, failing), "FAIL")


async def test_the_table_and_what_cannot_be_told():
    async with simulator(flaw="echo") as url:
        status, output = await cli("check", "--target", url, "--deep", "--metrics=off")
    assert status == 1 and output.count(" pass") == 5 and output.count("not supported") == 2
    assert "FAIL           the answer contains the prompt" in output
