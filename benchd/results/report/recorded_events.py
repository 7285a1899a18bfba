"""What a daemon's records say besides the figures of its probes: alarms, restarts and silences."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchd.core.events import (
    AlarmCleared,
    AlarmEvent,
    AlarmRaised,
    Entry,
    Event,
    NewModel,
    NewVersion,
    Restart,
)
from benchd.core.record import Record
from benchd.results.summary import seconds_open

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


class _Silences:
    """The longest times in which one probe had no request open."""

    def __init__(self, start: float) -> None:
        self._first = self._last = start
        self._requests = 0
        self._longest: list[tuple[float, float]] = []  # a heap of lengths, with their starts

    def add(self, start: float, end: float) -> None:
        self._requests += 1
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
            intervals = self._requests - 1 - count
            if intervals > count and length > GAP_INTERVALS * seconds / intervals:
                gaps = count
        return sorted((start, start + length) for length, start in longest[:gaps])


class RecordedEvents:
    """Takes notes while records are read. A probe is named `target/probe`, as its run is."""

    def __init__(self) -> None:
        self._alarm_events: dict[str, list[AlarmEvent]] = defaultdict(list)
        self._changes: dict[str, list[Event]] = defaultdict(list)
        self._silences: dict[str, list[_Silences]] = defaultdict(list)
        self._targets: dict[str, str] = {}

    def noting(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Passes on the entries of one file."""
        silences: dict[tuple[str, str], _Silences] = {}
        for entry in entries:
            if isinstance(entry, Record):
                if (own := silences.get((entry.target, entry.probe))) is None:
                    own = silences[entry.target, entry.probe] = _Silences(entry.time)
                    self._silences[name := f"{entry.target}/{entry.probe}"].append(own)
                    self._targets[name] = entry.target
                own.add(entry.time, entry.time + seconds_open(entry))
            elif not isinstance(entry, Event):
                pass
            elif isinstance(entry, AlarmEvent):
                self._alarm_events[f"{entry.target}/{entry.probe}"].append(entry)
            elif isinstance(entry, Restart | NewVersion | NewModel):
                self._changes[entry.target].append(entry)
            yield entry

    def covers(self, probe: str) -> bool:
        """Whether the probe's records were read, so that having no alarm means something."""
        return probe in self._targets

    def gaps(self, probe: str) -> list[tuple[float, float]]:
        return [gap for each in self._silences.get(probe, ()) for gap in each.gaps()]

    def server_changes(self, probe: str) -> list[Event]:
        return self._changes.get(self._targets.get(probe, ""), [])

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
