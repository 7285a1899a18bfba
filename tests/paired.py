"""Two simulated servers on one host whose speed wanders, for live comparisons in virtual time."""

import asyncio
import json
import math
import random

from benchd.config.options import section_from
from benchd.config.run_length import RunLength
from benchd.config.server_pair import targets_from
from benchd.experiment.paired.comparison import Gate, compare_live
from benchd.experiment.sweep import Environment
from benchd.transport.failure import Failure
from tests.helpers import in_virtual_time
from tests.simulated import SimulatedTarget, no_stalls


class Host:
    """How much slower than its best a host is: a drift, a neighbour that comes and goes, and
    requests that are now and then far slower than the rest."""

    def __init__(self, seed, drift=0.15, neighbour=1.8, noise=0.06, outliers=0.03):
        self._rng, self._now = random.Random(f"host {seed}"), 0.0
        self._drift, self._neighbour = drift, neighbour
        self._noise, self._outliers = noise, outliers
        self._level, self._is_shared = self._rng.gauss(0, 1), self._rng.random() < 0.5

    def slowness(self, now):
        passed, self._now, rng = now - self._now, now, self._rng
        kept = math.exp(-passed / 30)
        self._level = kept * self._level + math.sqrt(1 - kept**2) * rng.gauss(0, 1)
        self._is_shared ^= rng.random() > math.exp(-passed / 10)
        student = rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2) / 3)
        factor = math.exp(self._drift * self._level + self._noise * min(student, 30))
        factor *= min(2 * rng.paretovariate(1.5), 50) if rng.random() < self._outliers else 1
        return factor * (self._neighbour if self._is_shared else 1)


class Server(SimulatedTarget):
    """Notes each request in `log`. `fault` is asked about each, by its purpose and the time."""

    def __init__(self, config, log, host, fault=None, **settings):
        super().__init__(0, config, **{"noise": 0, "prefill_ms": 3, "decode_ms": 15} | settings)
        self._log, self._host, self._fault = log, host, fault or (lambda purpose, now: None)
        self._best = self.engine.settings

    async def transmit(self, path, body, headers, reply, timing):
        now, purpose = self.clock.monotonic(), headers["X-Benchd"]
        seen = {"port": self.endpoint.address.port, "purpose": purpose, "start": now}
        self._log.append(seen := seen | json.loads(body))
        if self._host:
            self.engine.change(
                prefill_ms=self._best.prefill_ms * self._host.slowness(now),
                decode_ms=self._best.decode_ms * self._host.slowness(now),
            )
        try:
            fault = self._fault(purpose, now)
            if isinstance(fault, Failure):
                raise fault
            began = self.clock.monotonic()
            timing.sent = began
            await asyncio.sleep(fault or 0)
            await super().transmit(path, body, headers, reply, timing)
            timing.connected = timing.sent = timing.send_returned = began
        finally:
            seen["end"] = self.clock.monotonic()


def compared(old=None, new=None, *, seed=0, host=None, log=None, one_server=False, **flags):
    """`old` and `new` are each server's settings, and `flags` are those of `compare`."""
    gate = {name: flags.pop(name) for name in ("tolerance", "same_answers") if name in flags}
    hooks = {name: flags.pop(name) for name in ("observer", "stop") if name in flags}
    flags = (
        {"duration": 300} | ({} if flags.keys() & {"rate", "speed"} else {"interval": 0}) | flags
    )
    settings, made = [new or {}, old or {}], []

    def new_target(config):
        made.append(Server(config, [] if log is None else log, host, **settings.pop()))
        if one_server:
            made[-1].engine = made[0].engine
        return made[-1]

    return in_virtual_time(
        compare_live(
            targets_from("127.0.0.1:1", "127.0.0.1:2", flags),
            Gate(section_from(RunLength, flags), **{"tolerance": 0.1} | gate),
            environment=Environment(new_target, no_stalls, lambda: random.Random(seed)),
            **hooks,
        )
    )
