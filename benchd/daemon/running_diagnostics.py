"""The tasks that send diagnostic requests, at most one for each target."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchd.alarm.detector import RegressionDetector
from benchd.core.events import Emit
from benchd.load.diagnostics import DiagnosticSender, lending_probe
from benchd.load.probe import Probe
from benchd.load.stalls import StallMonitor


class _Running(NamedTuple):
    sender: DiagnosticSender
    task: asyncio.Task[None]


class RunningDiagnostics:
    """Each target borrows one of its probes for them. `block` gives the alarm's block length."""

    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        stalls: StallMonitor,
        emit: Emit,
        detector: RegressionDetector,
        block: Callable[[], float],
    ) -> None:
        self._tasks, self._stalls, self._emit = tasks, stalls, emit
        self._detector, self._block = detector, block
        self._by_target: dict[str, _Running] = {}

    def start(self, target: str, probes: Sequence[Probe], share: float, period: float) -> None:
        """After this `share` of the `period`, unless the target's are running already."""
        if target in self._by_target:
            return
        probe = lending_probe(probes)
        sender = DiagnosticSender(
            probe,
            self._stalls,
            self._emit,
            self._block,
            lambda: self._detector.long_prompt_words(target, probe.config.name),
        )
        # The period is stretched to whole blocks, so that the rounds are spread evenly over each.
        block = self._block()
        task = self._tasks.create_task(sender.run(share * math.ceil(period / block) * block))
        self._by_target[target] = _Running(sender, task)

    def can_go_on(self, target: str, probes: Sequence[Probe]) -> bool:
        """Whether they use the probe that they would choose among these."""
        running = self._by_target.get(target)
        return running is not None and running.sender.probe is lending_probe(probes)

    def hurry(self, target: str) -> None:
        if running := self._by_target.get(target):
            running.sender.hurry()

    def cancel(self, target: str) -> None:
        """They cannot start again until `pop` has taken them."""
        if running := self._by_target.get(target):
            running.task.cancel()

    def pop(self, target: str) -> list[asyncio.Task[None]]:
        """The target's task, if it has one, for the caller to cancel and wait for."""
        running = self._by_target.pop(target, None)
        return [running.task] if running else []
