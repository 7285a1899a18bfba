"""History files made by the real collector and writer, on a clock that the test moves."""

from benchd.core.events import AlarmCleared, Paused, Restart
from benchd.core.record import Outcome
from benchd.history.collector import Collector, Observation
from benchd.history.schema import DAY, HOUR, MINUTE
from benchd.history.writer import MAX_BYTES, HistoryWriter
from tests.helpers import record

START = 1_799_971_200  # 2027-01-15 00:00 UTC


class Recording:
    """Stands in for the daemon."""

    def __init__(
        self, path, now=START, keys=(("t", "p"),), cost=None, max_bytes=MAX_BYTES, every=5
    ):
        self.now, self._keys, self._cost, self._every = now, keys, cost, every
        self._writer = HistoryWriter(path, max_bytes)
        self._start()

    def _start(self):
        self.collector = Collector(self.now, MINUTE, self._every + 2, self._cost)

    def add(self, entry):
        self.collector.add(entry)

    def run(self, seconds, entries=(), state="ok", write=True):
        """The entries come first. `state` is of every probe, or else a mapping of targets."""
        states = state if isinstance(state, dict) else {key[0]: state for key in self._keys}
        seen = [Observation(key, states.get(key[0], "ok"), "why", {}) for key in self._keys]
        self.collector.observe(seen, self.now)
        for entry in entries:
            self.add(entry)
        for _ in range(seconds // self._every):
            self.now += self._every
            self.collector.observe(seen, self.now)
        if write:
            self._write()

    def stop_for(self, seconds):
        self.collector.close_early(self.now)
        self.now += seconds
        self._write()
        self._writer.close()
        self._start()

    def _write(self):
        self._writer.write(self.collector.take_batch(), self.now, 30 * DAY)


def an_eventful_day(path, probes, hours, start=START, name="evidence"):
    """Each probe sends a request every ten minutes, with a TTFT of 100 ms.

    | Hour | What happens |
    | 1    | t01 restarts, and is three times as slow |
    | 2    | t02 is down for the first half, and t03 is paused |
    | 4    | The daemon is not running |
    """
    keys = [(f"t{number:02}", "p") for number in range(probes)]
    recording = Recording(path, start, keys, every=MINUTE)
    while (now := recording.now) < start + hours * HOUR:
        hour, second = divmod(now - start, HOUR)
        states = {1: {"t01": "regressed"}, 2: {"t03": "paused"}}.get(hour, {})
        if hour == 2 and second < HOUR / 2:
            states["t02"] = "down"
        if hour == 4:
            recording.stop_for(HOUR)
            continue
        if (hour, second) == (1, 0):
            recording.add(Restart(time=now, target="t01"))
        if (hour, second) == (2, 0):
            alarm = {"signal": "ttft", "onset": now - HOUR, "ratio": 3, "since": "version 2"}
            alarm |= {"cause": "slower_prefill", "evidence": (name,), "severity": "critical"}
            recording.add(AlarmCleared(time=now, target="t01", probe="p", **alarm))
            recording.add(Paused(time=now, target="t03", probe="p"))
        replies = [_reply(key, now, states.get(key[0]), name) for key in keys]
        recording.run(10 * MINUTE, filter(None, replies), states, write=False)
    recording.stop_for(0)


def _reply(key, now, state, error):
    fields = {"time": now, "target": key[0], "probe": key[1]}
    if state == "down":
        return record(**fields, outcome=Outcome.SERVER_ERROR, good=False, error=error)
    ttft = 0.3 if state == "regressed" else 0.1
    return None if state == "paused" else record(**fields, good=True, ttft_seconds=ttft)
