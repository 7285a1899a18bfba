"""What a daemon's records say besides the figures of its probes: alarms, restarts and silences."""

import heapq
from collections import defaultdict
from typing import NamedTuple

from benchd.core.events import (
    AlarmCleared,
    AlarmEvent,
    AlarmRaised,
    Event,
    NewModel,
    NewVersion,
    Restart,
)
from benchd.core.signals import ALARM_SIGNALS
from benchd.core.text import plural
from benchd.results.report.axes import format_clock

# A silence is a gap if it is this many times a probe's mean time between requests. Poisson
# arrivals leave one that long once in 3 million requests.
GAP_INTERVALS = 15
SHORTEST_GAP = 5.0  # seconds
MOST_GAPS = 20  # for each probe; the longest are kept


class RecordedAlarm(NamedTuple):
    """An alarm as it was last described. It has no end if it was open when the records ended."""

    event: AlarmEvent
    is_critical: bool  # at any time
    end: float | None

    @property
    def size(self) -> str:
        return f"{ALARM_SIGNALS[self.event.signal].label} ×{self.event.ratio:.2f}"

    @property
    def cause(self) -> str:
        return self.event.cause.replace("_", " ")

    @property
    def summary(self) -> str:
        return f"{self.size} its baseline from {format_clock(self.event.onset)}: {self.cause}"


class Silences:
    """The longest times in which one probe had no request open."""

    def __init__(self) -> None:
        self._first = self._last = 0.0
        self.requests = 0
        self._longest: list[tuple[float, float]] = []  # a heap of lengths, with their starts

    def add(self, start: float, end: float) -> None:
        if not self.requests:
            self._first = self._last = start
        self.requests += 1
        if start - self._last >= SHORTEST_GAP:
            heapq.heappush(self._longest, (start - self._last, self._last))
            if len(self._longest) > MOST_GAPS:
                heapq.heappop(self._longest)
        if end > self._last:
            self._last = end

    def gaps(self) -> list[tuple[float, float]]:
        seconds, gaps = self._last - self._first, 0
        longest = sorted(self._longest, reverse=True)
        for count, (length, _) in enumerate(longest, 1):
            # The mean leaves out this silence and the longer ones, which could otherwise hide it.
            seconds -= length
            intervals = self.requests - 1 - count
            if intervals > count and length > GAP_INTERVALS * seconds / intervals:
                gaps = count
        return sorted((start, start + length) for length, start in longest[:gaps])


class RecordedEvents:
    """Takes notes while records are read. A probe is named `target/probe`, as its run is."""

    def __init__(self, finds_gaps: bool = True) -> None:
        """Finding gaps costs time for each request, and only plots show them."""
        self._finds_gaps = finds_gaps
        self._alarm_events: dict[str, list[AlarmEvent]] = defaultdict(list)
        self._changes: dict[str, list[Event]] = defaultdict(list)
        self._silences: dict[str, list[Silences]] = defaultdict(list)
        self._targets: dict[str, str] = {}

    def watch(self, target: str, probe: str) -> Silences | None:
        """What must be told of each request that the probe has in one file."""
        if not self._finds_gaps:
            return None
        self._targets[name := f"{target}/{probe}"] = target
        self._silences[name].append(silences := Silences())
        return silences

    def note(self, event: Event) -> None:
        if isinstance(event, AlarmEvent):
            self._alarm_events[f"{event.target}/{event.probe}"].append(event)
        elif isinstance(event, Restart | NewVersion | NewModel):
            self._changes[event.target].append(event)

    def covers(self, probe: str) -> bool:
        """Whether the probe's records were read, so that having no alarm means something."""
        return any(each.requests for each in self._silences.get(probe, ()))

    def gaps(self, probe: str) -> list[tuple[float, float]]:
        return [gap for each in self._silences.get(probe, ()) for gap in each.gaps()]

    def server_changes(self, probe: str) -> list[Event]:
        return self._changes.get(self._targets[probe], []) if self.covers(probe) else []

    def alarms(self, probe: str) -> list[RecordedAlarm]:
        """In the order of their onsets. Files may have been read in any order."""
        ended: list[RecordedAlarm] = []
        still_open: dict[str, RecordedAlarm] = {}
        for event in sorted(self._alarm_events.get(probe, ()), key=lambda event: event.time):
            before = still_open.pop(event.signal, None)
            if before and isinstance(event, AlarmRaised) and event.onset > before.event.time:
                # Its end was not recorded, as when the daemon was started without its state.
                ended.append(before._replace(end=event.onset))
                before = None
            is_critical = event.severity != "warning" or bool(before and before.is_critical)
            if isinstance(event, AlarmCleared):
                ended.append(RecordedAlarm(event, is_critical, event.time))
            else:
                still_open[event.signal] = RecordedAlarm(event, is_critical, None)
        return sorted([*ended, *still_open.values()], key=lambda alarm: alarm.event.onset)

    def alarm_notes(self) -> list[str]:
        """A sentence for each probe that had an alarm, since a table of figures hides them."""
        notes = []
        for probe in sorted(self._alarm_events):
            alarms = self.alarms(probe)
            still_open = [alarm for alarm in alarms if alarm.end is None]
            counts = f"{plural(len(alarms), 'latency alarm')}, {len(still_open):,} open at the end"
            which = "open one" if still_open else "one"
            notes.append(
                f"{probe}: {counts}. The latest {which}: {(still_open or alarms)[-1].summary}."
            )
        return notes
