"""One request a probe, to see that a configuration works."""

import asyncio
import time
from typing import NamedTuple

from benchd.config.schema import Config
from benchd.load.probe import Probe
from benchd.load.stalls import StallWatch
from benchd.load.target import Target
from benchd.record import Entry, Record


class Checked(NamedTuple):
    target: Target
    records: list[Record]
    caveats: dict[str, str | None]


async def check(config: Config) -> list[Checked]:
    watch, targets = StallWatch(), [Target(target) for target in config.targets]
    return await asyncio.gather(*(_check_target(target, watch) for target in targets))


async def _check_target(target: Target, watch: StallWatch) -> Checked:
    entries: list[Entry] = []
    caveats = {}
    try:
        await target.detect()
        for config in target.config.probes if target.server else ():
            probe = Probe(target, config, watch)
            await probe.prepare()
            await probe.attempt(time.monotonic(), entries.append)
            caveats[config.name] = probe.calibration.caveat
    finally:
        await target.close()
    return Checked(target, [entry for entry in entries if isinstance(entry, Record)], caveats)
