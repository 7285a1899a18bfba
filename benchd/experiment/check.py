"""One request a probe, to see that a configuration works."""

import asyncio
import time
from typing import NamedTuple

from benchd.config.schema import Config
from benchd.load.probe import Probe
from benchd.load.stalls import StallWatch
from benchd.load.target import Target
from benchd.record import Entry, Record, Sample
from benchd.telemetry.monitor import Monitor


class Checked(NamedTuple):
    target: Target
    records: list[Record]
    caveats: dict[str, str | None]
    samples: list[Sample]


async def check(config: Config) -> list[Checked]:
    watch, targets = StallWatch(), [Target(target) for target in config.targets]
    return await asyncio.gather(*(_check_target(target, watch) for target in targets))


async def _check_target(target: Target, watch: StallWatch) -> Checked:
    entries: list[Entry] = []
    caveats = {}
    try:
        await target.detect()
        if target.server:
            await Monitor([target], entries.append).poll()
        for config in target.config.probes if target.server else ():
            probe = Probe(target, config, watch)
            await probe.prepare()
            await probe.attempt(time.monotonic(), entries.append)
            caveats[config.name] = probe.calibration.caveat
    finally:
        await target.close()
    records = [entry for entry in entries if isinstance(entry, Record)]
    return Checked(target, records, caveats, [e for e in entries if isinstance(e, Sample)])
