"""The daemon's way from request records to messages, in simulated time and without a network."""

from types import SimpleNamespace
from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.notify import ReceiverConfig
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.clock import Clock
from benchd.core.events import AlarmSettings
from benchd.core.record import Outcome
from benchd.daemon.pauses import ProbePause
from benchd.daemon.probe_health import ProbeHealth
from benchd.daemon.probe_memory import ProbeMemory
from benchd.daemon.probe_status import probe_statuses
from benchd.daemon.state import State, decode_state, encode_state
from benchd.daemon.subjects import subjects_of
from benchd.daemon.tuning import DaemonTuning
from benchd.load.target import NO_ACTIVITY
from benchd.notify.message import Message
from benchd.notify.receiver import Receiver
from benchd.notify.webhook import DeliveryError
from tests.helpers import record

START, TUNING = 1_800_000_000.0, DaemonTuning()
GOOD = record(good=True, ttft_seconds=0.1, tpot_seconds=0.01, duration_seconds=0.25)
REFUSED = record(outcome=Outcome.UNREACHABLE, good=False, error="connection refused")
WRONG = record(outcome=Outcome.WRONG_OUTPUT, good=False, error="expected 'Paris'")
MISSED = replace(GOOD, good=False)


def slowed(ratio):
    return replace(GOOD, ttft_seconds=0.1 * ratio)


class Told(NamedTuple):
    seconds: float
    message: Message

    @property
    def headlines(self):
        return [report.headline for report in self.message.reports if report.is_news]


class OnCall(Clock):
    """It is also the clock, the fleet and the webhook of the parts that it runs."""

    alarm_settings, name, format = AlarmSettings(), "1", "alertmanager"

    def __init__(self, *targets, **receiver):
        self.targets = list(targets) or [target("llm")]
        self.config = ReceiverConfig(url="http://127.0.0.1/", **receiver)
        self.now, self.state, self.told = 0, State(), []
        self.paused, self.groups, self.is_reachable = False, {}, True
        self.own_problems = []
        self.restart()

    def restart(self):
        self.state, self._health = decode_state(b"".join(encode_state(self.state))), {}
        incidents = self.state.incidents.setdefault("key", {})
        self.receiver = Receiver(
            self, incidents, self.state.timers.setdefault("key", {}), TUNING.notify, self.wall()
        )

    def resume(self):
        self.paused = False
        for health in self._health.values():
            health.history.clear(self.now)

    @property
    def headlines(self):
        return [headline for each in self.told for headline in each.headlines]

    def monotonic(self):
        return self.now

    def wall(self):
        return START + self.now

    def probes(self):
        return [(each, probe) for each in self.targets for probe in each.probes]

    def pause_of(self, target, probe):
        return ProbePause(None) if self.paused else None

    def health_of(self, target, probe):
        return self._health[target, probe]

    async def send(self, message, timeout):
        if not self.is_reachable:
            raise DeliveryError("HTTP 500")
        self.told.append(Told(self.now, message))

    async def run(self, minutes, answer=GOOD):
        """`answer` is a record, or a function of the target's and the probe's name."""
        for _ in range(round(60 * minutes)):
            self.now += 1
            for each, probe in self.probes():
                health = self._health.get((each.name, probe.name)) or self._start(each, probe)
                if self.now % probe.pace == 0 and not self.paused:
                    self._request(each, probe, health, answer)
            if self.now % TUNING.check_states_every == 0:
                await self._check()

    def _start(self, target, probe):
        memories = self.state.probes.setdefault(target.name, {})
        running = SimpleNamespace(config=probe, activity=lambda: NO_ACTIVITY)
        health = ProbeHealth(running, memories.setdefault(probe.name, ProbeMemory()), self, TUNING)
        self._health[target.name, probe.name] = health
        return health

    def _request(self, target, probe, health, answer):
        answer = answer(target.name, probe.name) if callable(answer) else answer
        names = {"target": target.name, "probe": probe.name, "group": target.group}
        entry = replace(answer, time=self.wall(), **names)
        health.history.add(entry, self.now)
        self.state.detector.add(entry)

    def statuses(self):
        return list(probe_statuses(self, self.state.detector))

    async def _check(self):
        subjects = dict(subjects_of(self.statuses(), self.groups, self.own_problems, self.wall()))
        receiver, errors = self.receiver, []
        await receiver.update(subjects, self.now, TUNING.check_states_every)
        if receiver.is_due(self.now):
            for batch, keys in receiver.batches().items():
                errors.append(await receiver.deliver(batch, keys, "http://benchd:9788"))
            receiver.end_round(errors[-1], self.now)


def target(name, *probes, **more):
    return TargetConfig(url="x", name=name, probes=probes or (ProbeConfig(),), **more)
