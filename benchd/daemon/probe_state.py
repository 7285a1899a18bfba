"""The state of a probe, which the status page, the metrics and the recording rules all show.

`RequestHistory` keeps a summary of a probe's recent requests, and `probe_state` turns that summary
into one word. Neither reads a clock: all times are monotonic seconds that the caller passes in.

Two kinds of trouble are judged as shares. An *error* is a request that failed. A *miss* is any
request that was not good: an error, a reply slower than the SLO, or a request skipped because of
the in-flight cap or back-off. The limits and windows of ERRORS and MISSES are those with which the
alerts BenchdErrors and BenchdSloBurn begin.

A plain sliding window would flap for a probe that sends rarely, and would stay bad for minutes
after an outage has ended. So a window is stretched until it holds `least_requests`, and it forgets
what came before a clean run of `recovery_requests` that has lasted RECOVERY_SECONDS. That many
requests would hold three bad ones on average if the share were still at its limit.
"""

import itertools
from collections import Counter, deque
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from benchd.alarm.status import SignalStatus
from benchd.config.probe import ProbeConfig
from benchd.core.events import Entry, Skipped
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.signals import SIGNALS, AlarmSignalName

ProbeState = Literal[
    "down", "silent", "regressed", "failing", "starting", "paused", "learning", "ok"
]
STATES: tuple[ProbeState, ...] = get_args(ProbeState)  # the worst first


class ShareRule(NamedTuple):
    """When a share of bad requests makes a probe `failing`."""

    limit: float
    seconds: float
    least_requests: int
    recovery_requests: int


ERRORS = ShareRule(limit=0.05, seconds=600.0, least_requests=1, recovery_requests=60)
MISSES = ShareRule(limit=0.144, seconds=300.0, least_requests=60, recovery_requests=20)
RECOVERY_SECONDS = 120.0
BUCKET_SECONDS = 10.0  # windows count in buckets, so their size does not grow with the rate

KEPT_OUTCOMES = 20
NOTED_SHARE = 0.25  # a server that stalls once also releases its output in a burst
DOWN_AFTER_ERRORS = 3  # in a row
FAILING_AFTER_ERRORS = 2  # among the kept outcomes
FAILING_AFTER_MISSES = 2  # in a row, with no good request for LONGEST_WAIT
LONGEST_WAIT = 180.0  # seconds
SCHEDULE_SLACK = 10.0  # seconds


class _Bucket:
    __slots__ = ("bad", "start", "total")

    def __init__(self, start: float) -> None:
        self.start = start
        self.total = self.bad = 0


class _ShareWindow:
    """The share of bad requests in a sliding window."""

    def __init__(self, rule: ShareRule, recovery_seconds: float) -> None:
        self._rule, self._recovery_seconds = rule, recovery_seconds
        self._buckets: deque[_Bucket] = deque()
        self._last_bad_at: float | None = None
        self._clean_run = 0

    def add(self, bad: bool, count: int, now: float) -> None:
        if not self._buckets or now - self._buckets[-1].start >= BUCKET_SECONDS:
            self._buckets = deque(reversed(self._current_buckets(now)))
            self._buckets.append(_Bucket(now))
        bucket = self._buckets[-1]
        bucket.total += count
        if bad:
            bucket.bad += count
            self._last_bad_at, self._clean_run = now, 0
        elif self._last_bad_at is not None:
            self._clean_run += count
            is_long = self._clean_run >= self._rule.recovery_requests
            if is_long and now - self._last_bad_at >= self._recovery_seconds:
                while self._buckets and self._buckets[0].start <= self._last_bad_at:
                    self._buckets.popleft()
                self._last_bad_at = None

    def share(self, now: float) -> float:
        """Until there have been `least_requests`, the missing ones count as not bad."""
        buckets = self._current_buckets(now)
        total = sum(bucket.total for bucket in buckets)
        return sum(bucket.bad for bucket in buckets) / max(total, self._rule.least_requests)

    def _current_buckets(self, now: float) -> list[_Bucket]:
        """The newest first."""
        buckets, total = [], 0
        for bucket in reversed(self._buckets):
            if now - bucket.start > self._rule.seconds and total >= self._rule.least_requests:
                break
            buckets.append(bucket)
            total += bucket.total
        return buckets


class RecentRequests(NamedTuple):
    """What a probe's requests have shown lately."""

    failed: tuple[bool, ...] = ()  # for each of the last KEPT_OUTCOMES requests, the oldest first
    error_share: float = 0.0
    miss_share: float = 0.0
    misses_in_a_row: int = 0
    backing_off: bool = False
    seconds_since_result: float = 0.0  # since a request ended or was skipped for back-off
    seconds_since_good: float = 0.0
    seconds_waiting: float = 0.0  # since the first request that fell due after that last result
    notes: tuple[str, ...] = ()  # those on over NOTED_SHARE of the last KEPT_OUTCOMES requests


class RequestHistory:
    """Summarises one probe's requests, in constant memory."""

    def __init__(self, now: float, recovery_seconds: float = RECOVERY_SECONDS) -> None:
        self._recovery_seconds = recovery_seconds
        self.clear(now)

    def clear(self, now: float) -> None:
        self._failed: deque[bool] = deque(maxlen=KEPT_OUTCOMES)
        self._notes: deque[list[str]] = deque(maxlen=KEPT_OUTCOMES)
        self._errors = _ShareWindow(ERRORS, self._recovery_seconds)
        self._misses = _ShareWindow(MISSES, self._recovery_seconds)
        self._misses_in_a_row = 0
        self._backing_off = False
        self._good_at = now
        self.restart_waiting(now)

    def restart_waiting(self, now: float) -> None:
        self._result_at = now
        self._due_at: float | None = None

    def request_due(self, now: float) -> None:
        """A request is about to be sent or skipped."""
        if self._due_at is None:
            self._due_at = now

    def add(self, entry: Entry, now: float) -> None:
        if isinstance(entry, Record):
            self._add_record(entry, now)
        elif isinstance(entry, Skipped) and entry.reason.counts_against_server:
            self._add_miss(entry.count, now)
            if entry.reason is SkipReason.BACKOFF:
                self._backing_off = True
                self.restart_waiting(now)

    def _add_record(self, record: Record, now: float) -> None:
        if record.outcome is Outcome.CANCELLED:  # it says nothing about the server
            self._due_at = None
            return
        failed = record.outcome.failed
        self._failed.append(failed)
        self._notes.append(record.notes)
        self._errors.add(failed, 1, now)
        if record.good:
            self._misses.add(False, 1, now)
            self._misses_in_a_row, self._good_at = 0, now
        else:
            self._add_miss(1, now)
        self._backing_off = False
        self.restart_waiting(now)

    def _add_miss(self, count: int, now: float) -> None:
        self._misses.add(True, count, now)
        self._misses_in_a_row += count

    def recent(self, now: float) -> RecentRequests:
        notes = Counter(itertools.chain.from_iterable(self._notes)) if any(self._notes) else {}
        return RecentRequests(
            failed=tuple(self._failed),
            error_share=self._errors.share(now),
            miss_share=self._misses.share(now),
            misses_in_a_row=self._misses_in_a_row,
            backing_off=self._backing_off,
            seconds_since_result=now - self._result_at,
            seconds_since_good=now - self._good_at,
            seconds_waiting=0.0 if self._due_at is None else now - self._due_at,
            notes=tuple(note for note, n in notes.items() if n > NOTED_SHARE * len(self._notes)),
        )


def probe_state(
    probe: ProbeConfig,
    paused: bool,
    recent: RecentRequests,
    signals: Mapping[AlarmSignalName, SignalStatus],
) -> ProbeState:
    """The first state that fits. `signals` are the probe's, in the order of the signal table."""
    if paused:
        return "paused"
    if _is_overdue(probe, recent):
        return "silent"
    if not recent.failed:
        return "failing" if _is_failing(recent) else "starting"
    if all(recent.failed[-DOWN_AFTER_ERRORS:]):
        return "down"
    if any(signal.alarm for signal in signals.values()):
        return "regressed"
    # Prefill does not count: without diagnostic requests, the probe itself is still measured.
    if any(signal.blind for name, signal in signals.items() if name in SIGNALS):
        return "silent"
    if _is_failing(recent):
        return "failing"
    # Only the first signal counts: a later one, such as TPOT, may never get a value to learn from.
    if signals and next(iter(signals.values())).learning:
        return "learning"
    return "ok"


def _is_overdue(probe: ProbeConfig, recent: RecentRequests) -> bool:
    expected_within = _longest_gap(probe) + probe.timeout + SCHEDULE_SLACK
    return recent.seconds_since_result > expected_within or recent.seconds_waiting > LONGEST_WAIT


def _longest_gap(probe: ProbeConfig) -> float:
    """The most seconds that the probe's schedule plausibly leaves between two requests."""
    if probe.rate:
        return 10 / probe.rate  # one gap in 22,000 between Poisson arrivals is longer
    if probe.open_loop:
        return 3600.0  # stages and traces can have idle periods of any length
    return 2 * probe.pace


def _is_failing(recent: RecentRequests) -> bool:
    # A probe that sends rarely would take hours to fill the window of MISSES.
    only_misses = (
        recent.misses_in_a_row >= FAILING_AFTER_MISSES and recent.seconds_since_good > LONGEST_WAIT
    )
    return (
        recent.backing_off
        or sum(recent.failed) >= FAILING_AFTER_ERRORS
        or recent.error_share > ERRORS.limit
        or recent.miss_share > MISSES.limit
        or only_misses
    )
