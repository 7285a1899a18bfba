"""Scores the alarm on recordings of real servers: python -m benchmarks.recordings [FILE...].

Without files it takes those in tests/data/recordings. `benchmarks.record` makes new ones.
"""

import itertools
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchd.alarm.replay import PastAlarm, replay
from benchd.core.diagnostic import Diagnostic
from benchd.core.events import Entry, Restart
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample
from benchd.results.records_file import RecordsReader
from benchmarks.harness import ROOT, table

INJECTED_AT, WITHIN = 15 * 60.0, 3 * 60.0
BEFORE_STAGE = 90.0  # a stage's slowdown is measured against this many seconds before it


class Recording(NamedTuple):
    name: str
    entries: list[Entry]
    stages: list[tuple[float, str | None]]  # when each began, and its fault

    @classmethod
    def read(cls, path: Path) -> "Recording":
        name = path.name.partition(".")[0]
        stages = json.loads(path.with_name(f"{name}.stages.json").read_text())
        return cls(name, list(RecordsReader(path)), [(start, fault) for start, fault in stages])

    @property
    def start(self) -> float:
        return self.stages[0][0]

    @property
    def healthy_seconds(self) -> float:
        return self.stages[1][0] - self.start

    def requests(self, start: float, end: float) -> list[Record]:
        records = (each for each in self.entries if isinstance(each, Record))
        return [each for each in records if start <= each.time < end and each.outcome is Outcome.OK]

    def without_metrics(self) -> list[Entry]:
        """Restarts go too, since benchd learns of them from the server's metrics."""
        return [entry for entry in self.entries if not isinstance(entry, Sample | Restart)]

    def injected(self, field: str, factor: float, at: float, until: float) -> Iterator[Entry]:
        """The entries until `until` seconds in, with one latency multiplied from `at` on."""
        for entry in self.entries:
            seconds = entry.time - self.start
            if isinstance(entry, Record) and seconds >= at and (value := getattr(entry, field)):
                entry = replace(entry, **{field: value * factor})
            if seconds < until:
                yield entry


def injections(recordings: list[Recording]) -> str:
    rows = []
    for each in recordings:
        healthy = each.healthy_seconds
        if healthy < INJECTED_AT + WITHIN:
            continue
        alarms = replay(each.injected("ttft_seconds", 1.25, INJECTED_AT, healthy))
        raised = (alarm.raised_at - each.start for alarm in alarms if alarm.signal == "ttft")
        delay = next((at - INJECTED_AT for at in raised if at > INJECTED_AT), None)
        times = range(11 * 60, int(healthy - WITHIN), 20)

        def share(field: str, factor: float, each: Recording = each, times: range = times) -> str:
            found = (replay(each.injected(field, factor, at, at + WITHIN)) for at in times)
            return f"{sum(map(bool, found))} of {len(times)}"

        rows.append(
            [
                f"`{each.name}`",
                f"{healthy / 60:.0f}",
                str(len(replay(each.injected("ttft_seconds", 1, 0, healthy)))),
                "Missed" if delay is None else f"{delay / 60:.1f}",
                share("ttft_seconds", 1.25),
                share("tpot_seconds", 0.7),
            ]
        )
    head = ["Recording", "Healthy minutes", "Alarms in them", "Delay for TTFT ×1.25, min"]
    return table([*head, "Caught from other minutes", "False alarms for TPOT ×0.7"], rows)


def describe(alarms: list[PastAlarm], start: float, end: float) -> str:
    raised = [alarm for alarm in alarms if start <= alarm.raised_at < end]
    if not raised:
        return "None"
    causes = ", ".join(dict.fromkeys(f"`{alarm.cause}`" for alarm in raised))
    return f"{causes} after {(raised[0].raised_at - start) / 60:.1f} min"


def slowdown(recording: Recording, field: str, start: float, end: float) -> str:
    def median(records: list[Record]) -> float:
        return float(statistics.median(filter(None, (getattr(each, field) for each in records))))

    first = recording.requests(start, end)[0].time
    before = recording.requests(recording.start, start)
    before = [each for each in before if each.time > before[-1].time - BEFORE_STAGE]
    return f"×{median(recording.requests(first, end)) / median(before):.2f}"


def stages(recording: Recording) -> str:
    both = replay(recording.entries), replay(recording.without_metrics())
    rows, in_healthy = [], 0
    for (start, fault), (end, _) in itertools.pairwise(recording.stages):
        if fault is None:
            in_healthy += sum(start <= alarm.raised_at < end for alarm in both[0])
            continue
        cause, _, flags = fault.partition("=")
        rows.append(
            [
                f"`{cause}`" + (f" (`{flags}`)" if flags else ""),
                *(slowdown(recording, f"{name}_seconds", start, end) for name in ("ttft", "tpot")),
                *(describe(alarms, start, end) for alarms in both),
            ]
        )
    head = [f"Fault in `{recording.name}`", "TTFT", "TPOT", "With the server's metrics", "Without"]
    return f"{table(head, rows)}\nAlarms raised in the healthy stages: {in_healthy}\n"


def disturbance(recording: Recording) -> str:
    """What the diagnostic requests cost, and whether the request after a round is slower."""
    rounds = [entry for entry in recording.entries if isinstance(entry, Diagnostic)]
    share = sum(each.server_seconds for each in rounds) / (rounds[-1].time - recording.start)
    ratios = []
    for each in rounds:
        later = recording.requests(each.time, recording.stages[1][0])[:2]
        if len(later) == 2 and later[0].ttft_seconds and later[1].ttft_seconds:
            ratios.append(later[0].ttft_seconds / later[1].ttft_seconds)
    return (
        f"Diagnostic requests took {share:.1%} of the time. The TTFT of the request after a round "
        f"was ×{statistics.median(ratios):.3f} of the next one's (median of {len(ratios)}).\n"
    )


if __name__ == "__main__":
    paths = [Path(name) for name in sys.argv[1:]] or (ROOT / "tests/data/recordings").glob("*.gz")
    recordings = [Recording.read(path) for path in sorted(paths)]
    print(injections(recordings))
    for recording in recordings:
        print(stages(recording))
        if any(isinstance(entry, Diagnostic) for entry in recording.entries):
            print(disturbance(recording))
