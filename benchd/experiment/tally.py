"""The figures of the requests that start from one moment on."""

import copy
import time

from benchd.config.probe import ProbeConfig
from benchd.core.events import Entry
from benchd.core.record import Record
from benchd.core.samples import Sample
from benchd.results.energy import RunEnergy
from benchd.results.summary import Summary


class Tally:
    def __init__(
        self, window: int, probe: ProbeConfig, users: int, energy: RunEnergy, amid_load: bool
    ) -> None:
        self.window = window  # the first whose requests it keeps
        self.began, self.began_at = time.monotonic(), time.time()
        self.summary = Summary()
        self.energy = copy.deepcopy(energy)
        self.energy.warmed_up = amid_load
        self.lost = 0.0  # the time that the average user spent on a request from before
        self._probe, self._users = probe, users

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def add(self, entry: Entry, window: int) -> None:
        """`window` is the one in which the request started."""
        probe = self._probe
        if window >= self.window:
            self.summary.add(entry, self.elapsed)
        elif (
            isinstance(entry, Record)
            and not probe.open_loop
            and (entry.duration_seconds or 0) >= probe.pace
        ):
            self.lost += self.elapsed / self._users

    def add_sample(self, sample: Sample, over: bool) -> None:
        self.energy.add(sample, self.elapsed, over)
