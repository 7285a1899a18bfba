"""A summary of one probe's recent requests, from which `probe_state` decides the probe's state.

It reads no clock: all times are monotonic seconds that the caller passes in.

Two kinds of trouble are counted as shares. An *error* is a request that failed. A *miss* is any
request that was not good: an error, a reply that is incomplete or slower than the SLO, or a
request skipped because of the in-flight cap or back-off. The limits and windows are those with
which the alerts BenchdErrors and BenchdSloBurn begin.

A plain sliding window would flap for a probe that sends rarely, and would stay bad for minutes
after an outage has ended. So a window is stretched until it holds `least_requests`, and it forgets
what came before a clean run of `recovery_requests` that has lasted RECOVERY_SECONDS. That many
requests would hold three bad ones on average if the share were still at its limit.
"""

import bisect
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.core.events import ConversationEnded, Entry, Skipped
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.signals import SIGNALS, TPOT, TTFT, SignalName, TurnKind, turn_kind
from benchd.daemon.slow_burn import SlowBurn
from benchd.daemon.usual_wait import UsualWait
from benchd.load.target import NO_ACTIVITY, Activity


class ShareRule(NamedTuple):
    """When a share of bad requests makes a probe `failing`."""

    limit: float
    seconds: float
    least_requests: int
    recovery_requests: int


ERRORS = ShareRule(limit=0.05, seconds=600.0, least_requests=1, recovery_requests=60)
FAST_BURN = 14.4  # times the error budget; an hour of that uses 2% of a month's budget
HIGHEST_MISS_LIMIT = 0.5  # however lax the objective is
RECOVERY_SECONDS = 120.0
BUCKET_SECONDS = 10.0  # windows count in buckets, so their size does not grow with the rate

KEPT_OUTCOMES = 20
NOTED_SHARE = 0.25  # a server that stalls once also releases its output in a burst
WRONG_ANSWERS, WRONG_ANSWERS_SECONDS = 3, 900.0  # as in the alert BenchdWrongOutput
# Pairs of a time, in periods of recovery, and a number of requests: 15 minutes, and an hour.
SETTLED_AFTER = ((7.5, KEPT_OUTCOMES), (30.0, 5))


def miss_rule(objective: float) -> ShareRule:
    """It takes nine misses to pass the limit."""
    limit = min(round(FAST_BURN * (1 - objective), 9), HIGHEST_MISS_LIMIT)
    return ShareRule(limit, 300.0, math.floor(8.7 / limit), math.floor(3 / limit))


class Share(NamedTuple):
    """The bad requests in a window."""

    bad: int = 0
    total: int = 0
    is_over_limit: bool = False


NO_SHARE = Share()


class _ShareWindow:
    """The share of bad requests in a sliding window."""

    __slots__ = (
        "_bad",
        "_clean_run",
        "_last_bad_at",
        "_recovery_seconds",
        "_rule",
        "_starts",
        "_totals",
    )

    def __init__(self, rule: ShareRule, recovery_seconds: float) -> None:
        self._rule, self._recovery_seconds = rule, recovery_seconds
        # For each bucket, the oldest first: its start, its requests and the bad ones among those.
        self._starts, self._totals, self._bad = array("d"), array("Q"), array("Q")
        self._last_bad_at: float | None = None
        self._clean_run = 0

    def use_rule(self, rule: ShareRule) -> None:
        self._rule = rule

    def add(self, bad: bool, count: int, now: float) -> None:
        if not self._starts or now - self._starts[-1] >= BUCKET_SECONDS:
            self._drop(self._expired(now))
            self._starts.append(now)
            self._totals.append(0)
            self._bad.append(0)
        self._totals[-1] += count
        if bad:
            self._bad[-1] += count
            self._last_bad_at, self._clean_run = now, 0
        elif self._last_bad_at is not None:
            self._clean_run += count
            is_long = self._clean_run >= self._rule.recovery_requests
            if is_long and now - self._last_bad_at >= self._recovery_seconds:
                self._drop(bisect.bisect_right(self._starts, self._last_bad_at))
                self._last_bad_at = None

    def share(self, now: float) -> Share:
        """Until there have been `least_requests`, the missing ones count as not bad."""
        if self._last_bad_at is None:
            return NO_SHARE
        first, rule = self._expired(now), self._rule
        bad, total = sum(self._bad[first:]), sum(self._totals[first:])
        return Share(bad, total, bad / max(total, rule.least_requests) > rule.limit)

    def _expired(self, now: float) -> int:
        """How many of the oldest buckets are outside the window."""
        expired = bisect.bisect_left(self._starts, now - self._rule.seconds)
        total = sum(self._totals[expired:]) if expired else 0
        while expired and total < self._rule.least_requests:
            expired -= 1
            total += self._totals[expired]
        return expired

    def _drop(self, buckets: int) -> None:
        del self._starts[:buckets], self._totals[:buckets], self._bad[:buckets]


class FailedRequest(NamedTuple):
    """How one request failed."""

    outcome: Outcome
    error: str | None


class SlowRequest(NamedTuple):
    """A bound of the SLO that one request missed, and its seconds. A buffered stream has none."""

    signal: SignalName
    seconds: float | None


class IncompleteAnswer(NamedTuple):
    """An answer that the length limit ended before its grammar did."""

    tokens: int | None


# None if the bound is not known.
Miss = FailedRequest | SlowRequest | IncompleteAnswer | SkipReason | None


class RecentRequests(NamedTuple):
    """What a probe's requests have shown lately."""

    failed: tuple[bool, ...] = ()  # for each of the last KEPT_OUTCOMES requests, the oldest first
    errors: Share = NO_SHARE  # with a wrong answer counted as an error
    errors_in_a_row: int = 0
    last_failure: FailedRequest | None = None
    later_turn_failure: FailedRequest | None = None  # if the last later turn failed
    wrong_answer: FailedRequest | None = None  # the last one, if there have lately been too many
    seconds_since_wrong: float = math.inf
    misses: Share = NO_SHARE
    misses_in_a_row: int = 0
    last_miss: Miss = None
    has_been_good: bool = True
    is_settled: bool = True  # whether a share that is over its limit would have shown by now
    backing_off: bool = False
    is_open: bool = False  # whether a request is waiting for the server now
    expected_wait: float | None = None  # the most seconds until the open requests' first output
    has_timed_out: bool = False  # whether the last request that ended did
    seconds_unanswered: float = 0.0  # for which open or timed-out requests have had no output
    seconds_failing: float = 0.0  # since the first of the errors in a row began
    seconds_since_result: float = 0.0  # since a request ended or was skipped for back-off
    seconds_since_good: float = 0.0
    seconds_since_success: float = math.inf
    seconds_since_miss: float = math.inf
    seconds_since_error: float = math.inf
    seconds_waiting: float = 0.0  # since the first request that fell due after that last result
    notes: tuple[str, ...] = ()  # those on over NOTED_SHARE of the last KEPT_OUTCOMES requests
    is_in_conversation: bool = False  # whether a conversation has a turn to come
    # Since the last success of each kind of turn that has had one.
    seconds_since_turn: Mapping[TurnKind | None, float] = {}

    @property
    def lacks_later_turns(self) -> bool:
        return "first" in self.seconds_since_turn and "later" not in self.seconds_since_turn


class RequestHistory:
    """Summarises one probe's requests, in constant memory. It feeds `slow_burn` too."""

    # With so many attributes, an instance's dictionary would take 1.6 kB.
    __slots__ = (
        "_answered_at", "_backing_off", "_cleared_at", "_counted_at", "_due_at", "_error_at",
        "_errors", "_errors_in_a_row", "_failed", "_failing_since", "_good_at", "_has_been_good",
        "_last_failure", "_last_miss", "_later_turn_failure", "_miss_at", "_miss_rule", "_misses",
        "_misses_in_a_row", "_notes", "_probe", "_recovery_seconds", "_result_at", "_sessions",
        "_slow_burn", "_success_at", "_timeouts_since", "_turn_at", "_usual_wait",
        "_wrong_answers",
    )  # fmt: skip

    def __init__(
        self,
        probe: ProbeConfig,
        slow_burn: SlowBurn,
        now: float,
        recovery_seconds: float = RECOVERY_SECONDS,
    ) -> None:
        self._probe, self._slow_burn, self._recovery_seconds = probe, slow_burn, recovery_seconds
        self._miss_rule = miss_rule(probe.objective)
        self._usual_wait = UsualWait()
        self._sessions: set[str] = set()  # of the open conversations
        self._turn_at: dict[TurnKind | None, float] = {}
        self._result_at: float = now
        self.clear(now)

    def continue_as(self, probe: ProbeConfig, now: float) -> None:
        """Takes the settings of a probe that has replaced this one under the same name."""
        if (probe.objective, probe.slo) != (self._probe.objective, self._probe.slo):
            self._slow_burn.clear()
        self._probe, self._miss_rule = probe, miss_rule(probe.objective)
        self._misses.use_rule(self._miss_rule)
        self._turn_at.clear()
        self._restart_waiting(now)

    def clear(self, now: float) -> None:
        # Not deques, since even an empty one takes 760 bytes.
        self._failed = bytearray()
        self._notes: tuple[tuple[str, ...], ...] = ()  # empty while none of those has any
        self._wrong_answers: tuple[tuple[float, FailedRequest], ...] = ()
        self._errors = _ShareWindow(ERRORS, self._recovery_seconds)
        self._misses = _ShareWindow(self._miss_rule, self._recovery_seconds)
        self._errors_in_a_row = self._misses_in_a_row = 0
        self._last_failure: FailedRequest | None = None
        self._later_turn_failure: FailedRequest | None = None
        self._last_miss: Miss = None
        self._backing_off = self._has_been_good = False
        self._good_at = self._answered_at = self._failing_since = now
        self._cleared_at = self._counted_at = now
        self._success_at = self._miss_at = self._error_at = -math.inf
        self._timeouts_since: float | None = None  # the start of the first of those in a row
        self._restart_waiting(now)

    def expect_start(self, at: float) -> None:
        """A probe of a large fleet waits for its turn to start, which is no silence."""
        self._result_at = max(self._result_at, at)

    def _restart_waiting(self, now: float) -> None:
        self._result_at = now
        self._due_at: float | None = None

    def request_due(self, now: float) -> None:
        """A request is about to be sent or skipped."""
        if self._due_at is None:
            self._due_at = now

    def add(self, entry: Entry, now: float) -> None:
        if isinstance(entry, Record):
            self._add_record(entry, now)
        elif isinstance(entry, ConversationEnded):
            self._sessions.discard(entry.session)
            if entry.ending == "context_full":
                self._later_turn_failure = None
        elif isinstance(entry, Skipped) and entry.reason.counts_against_server:
            self._add_miss(entry.reason, entry.count, now)
            if entry.reason is SkipReason.BACKOFF:
                self._backing_off = True
                self._restart_waiting(now)

    def _add_record(self, record: Record, now: float) -> None:
        if record.outcome is Outcome.CANCELLED:  # it says nothing about the server
            self._due_at = None
            if record.is_later_turn:  # the think time before it was no silence
                self._result_at = now
            return
        failed = record.outcome.failed
        self._failed.append(failed)
        del self._failed[:-KEPT_OUTCOMES]
        if record.notes or self._notes:
            notes = *self._notes[1 - KEPT_OUTCOMES :], tuple(record.notes)
            self._notes = notes if any(notes) else ()
        self._errors.add(failed, 1, now)
        if record.outcome is not Outcome.TIMEOUT:
            self._answered_at, self._timeouts_since = now, None
        if failed:
            self._add_failure(record, now)
        else:
            self._add_success(record, now)
        if record.is_later_turn:
            self._later_turn_failure = self._last_failure if failed else None
        self._backing_off = False
        self._restart_waiting(now)

    def _add_failure(self, record: Record, now: float) -> None:
        started = now - (record.duration_seconds or 0.0)
        if not self._errors_in_a_row:
            self._failing_since = started
        self._errors_in_a_row += 1
        self._error_at = now
        self._last_failure = failure = FailedRequest(record.outcome, record.error)
        if record.outcome is Outcome.WRONG_OUTPUT:
            self._wrong_answers = (*self._wrong_answers[1 - WRONG_ANSWERS :], (now, failure))
        elif record.outcome is Outcome.TIMEOUT and self._timeouts_since is None:
            self._timeouts_since = started
        self._add_miss(failure, 1, now)

    def _add_success(self, record: Record, now: float) -> None:
        self._errors_in_a_row, self._success_at = 0, now
        if record.session:
            self._sessions.add(record.session)
            self._turn_at[turn_kind(record)] = now
        connect, duration = record.connect_seconds or 0.0, record.duration_seconds or 0.0
        size = record.detail.request.size(record.stream) if record.detail else 1.0
        self._usual_wait.add(connect + (record.ttft_seconds or duration), size, now - duration, now)
        if record.good:
            self._count(False, 1, now)
            self._misses_in_a_row, self._good_at, self._has_been_good = 0, now, True
        elif record.incomplete:
            self._add_miss(IncompleteAnswer(record.output_tokens), 1, now)
        else:
            self._add_miss(_missed_bound(record, self._probe.slo), 1, now)

    def _add_miss(self, miss: Miss, count: int, now: float) -> None:
        self._count(True, count, now)
        self._misses_in_a_row += count
        self._last_miss, self._miss_at = miss, now

    def _count(self, is_miss: bool, count: int, now: float) -> None:
        elapsed, self._counted_at = now - self._counted_at, now
        self._misses.add(is_miss, count, now)
        self._slow_burn.add(is_miss, count, elapsed, self._probe.objective, self._miss_rule.limit)

    def recent(self, now: float, activity: Activity = NO_ACTIVITY) -> RecentRequests:
        notes = Counter(itertools.chain.from_iterable(self._notes)) if self._notes else {}
        return RecentRequests(
            failed=tuple(map(bool, self._failed)),
            errors=self._errors.share(now),
            errors_in_a_row=self._errors_in_a_row,
            last_failure=self._last_failure,
            later_turn_failure=self._later_turn_failure,
            wrong_answer=self._wrong_answer(now),
            seconds_since_wrong=now - self._wrong_answers[-1][0]
            if self._wrong_answers
            else math.inf,
            misses=self._misses.share(now),
            misses_in_a_row=self._misses_in_a_row,
            last_miss=self._last_miss,
            has_been_good=self._has_been_good,
            is_settled=self._is_settled(now),
            backing_off=self._backing_off,
            is_open=activity.open_since is not None,
            expected_wait=self._usual_wait.expected(activity.size),
            has_timed_out=self._timeouts_since is not None,
            seconds_unanswered=self._seconds_unanswered(now, activity),
            seconds_failing=now - self._failing_since if self._errors_in_a_row else 0.0,
            seconds_since_result=now - self._result_at,
            seconds_since_good=now - self._good_at,
            seconds_since_success=now - self._success_at,
            seconds_since_miss=now - self._miss_at,
            seconds_since_error=now - self._error_at,
            seconds_waiting=0.0 if self._due_at is None else now - self._due_at,
            notes=tuple(note for note, n in notes.items() if n > NOTED_SHARE * len(self._failed)),
            is_in_conversation=bool(self._sessions),
            seconds_since_turn={turns: now - at for turns, at in self._turn_at.items()},
        )

    def _is_settled(self, now: float) -> bool:
        """A probe that sends rarely would take days to reach the full number of requests."""
        periods = (now - self._cleared_at) / self._recovery_seconds
        return any(
            periods >= least and len(self._failed) >= count for least, count in SETTLED_AFTER
        )

    def _wrong_answer(self, now: float) -> FailedRequest | None:
        wrong = self._wrong_answers
        is_frequent = len(wrong) == WRONG_ANSWERS and now - wrong[0][0] <= WRONG_ANSWERS_SECONDS
        return wrong[-1][1] if is_frequent else None

    def _seconds_unanswered(self, now: float, activity: Activity) -> float:
        """A timeout does not end the wait: the request after it is waiting for the same server."""
        starts = [at for at in (self._timeouts_since, activity.open_since) if at is not None]
        if not starts:
            return 0.0
        end = self._error_at if activity.open_since is None else now
        return max(0.0, end - max(min(starts), self._answered_at, activity.last_output_at))


def _missed_bound(record: Record, slo: Slo) -> SlowRequest | None:
    for name, signal in SIGNALS.items():
        bound, seconds = getattr(slo, name), signal.read(record)
        if signal is TTFT and seconds is not None:
            seconds += record.connect_seconds or 0.0
        if bound and seconds is not None and seconds > bound:
            return SlowRequest(name, seconds)
    return SlowRequest(TPOT.name, None) if record.buffered and slo.tpot else None
