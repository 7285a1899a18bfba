"""One request a probe, to see that a configuration works."""

import asyncio
import time
from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.target import TargetConfig
from benchd.core.events import Entry
from benchd.core.record import Record
from benchd.core.samples import Sample
from benchd.experiment.conformance import Finding, check_conformance
from benchd.load.probe import Probe
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.scrape.scraper import Scraper


class Checked(NamedTuple):
    target: Target
    records: list[Record]
    caveats: dict[str, list[str]]
    samples: list[Sample]
    findings: list[Finding]


async def check(configs: list[TargetConfig], deep: bool = False) -> list[Checked]:
    watch, targets = StallMonitor(), [Target(target) for target in configs]
    return await asyncio.gather(*(_check_target(target, watch, deep) for target in targets))


async def _check_target(target: Target, watch: StallMonitor, deep: bool) -> Checked:
    entries: list[Entry] = []
    caveats, findings = {}, []
    try:
        await target.detect()
        if target.server:
            await Scraper([target], entries.append).poll()
        for config in target.config.probes if target.server else ():
            probe = Probe(target, replace(config, cancel=None), watch)
            await probe.prepare()
            await probe.attempt(time.monotonic(), entries.append)
            caveats[config.name] = [*filter(None, [probe.calibration.caveat]), *probe.source.notes]
        if deep and target.server:
            findings = await check_conformance(target, target.server, watch)
    finally:
        await target.close()
    records = [entry for entry in entries if isinstance(entry, Record)]
    samples = [entry for entry in entries if isinstance(entry, Sample)]
    return Checked(target, records, caveats, samples, findings)
