"""Folds a run's records into its result, in memory that does not grow with the run."""

import sys
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from benchd.core.events import (
    ConversationEnded,
    Entry,
    Skipped,
)
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.runs import ChunkGaps
from benchd.core.signals import (
    DURATION,
    TURN_SIGNALS,
    judged_signals,
)
from benchd.results.chunk_gaps import CHUNK_GAP, GapCounts
from benchd.results.histogram import Histogram, RefinedHistogram, latency, merged
from benchd.results.latency_batch import (
    BATCH_REQUESTS,
    SIGNAL_FIELDS,
    LatencyBatch,
    Row,
    count_columns,
)
from benchd.results.saturation import saturation
from benchd.results.schema import Run, Saturation
from benchd.results.turns import ConversationCounts, InputTokens
from benchd.results.windows import OpenWindow, Windows

MAX_ERROR_KINDS = 10

_OVERHEADS = ("connect_seconds", "lag_seconds")  # counted for failed requests too
_FIELDS = (*SIGNAL_FIELDS, *_OVERHEADS)
_HISTOGRAMS = (*SIGNAL_FIELDS, *(signal.key for signal in TURN_SIGNALS), *_OVERHEADS)
_DURATIONS = [name for name in _HISTOGRAMS if name.endswith(DURATION.field)]
_read_signals, _read_overheads = attrgetter(*SIGNAL_FIELDS), attrgetter(*_OVERHEADS)
# Looking up a member of an enum is slow, and every request would do it several times.
_OK, _TIMEOUT, _CANCELLED = Outcome.OK, Outcome.TIMEOUT, Outcome.CANCELLED


def seconds_open(record: Record) -> float:
    """From the start of the attempt to its end, as nearly as the record tells."""
    if record.detail:
        return record.detail.ended_after
    return (record.connect_seconds or 0) + (record.duration_seconds or record.ttft_seconds or 0)


class Summary:
    """The counts and histograms of one run. Times are seconds since the run began."""

    def __init__(self, refined: bool = True, windowed: bool = True) -> None:
        """`refined` durations take up to a megabyte, too much for each probe of a fleet.

        Unless it is `windowed`, the result has no windows, which saves a third of the work.
        """
        self.requests = dict.fromkeys(Outcome, 0)
        self.skipped = dict.fromkeys(SkipReason, 0)
        self._histograms = {name: Histogram() for name in _HISTOGRAMS}
        if refined:
            self._histograms |= {name: RefinedHistogram() for name in _DURATIONS}
        # What is in no histogram yet.
        self._batch = LatencyBatch()
        self._overheads: list[Row] = []
        self._good = self._late = self.output_tokens = self._inputs = 0
        self._buffered = self._truncated = self._incomplete = 0
        self.input_tokens, self._conversations = InputTokens(), ConversationCounts()
        self._chunk_gaps = GapCounts()
        self._errors: Counter[str] = Counter()
        self._seen: set[str | None] = set()  # the clocks and token sources of ok requests
        self._last_answer = self._last_end = 0.0
        # Rounding is slow, so the last start of a record is kept apart until it is read.
        self._record_start = self._other_start = 0.0
        self._streamed = True
        self._windows, self._windowed = Windows(), windowed
        self._window = OpenWindow(size=0 if windowed else sys.maxsize)

    @classmethod
    def of_shards(cls, runs: Sequence[Run]) -> "Summary":
        """As if one process had seen all their requests."""
        whole, began = cls(), min(run.time for run in runs)
        for run in runs:
            whole._add_run(run, run.time - began)
        for name in _HISTOGRAMS:
            parts = [run.histograms[name] for run in runs if name in run.histograms]
            whole._histograms[name] = merged(parts)
        whole._windows = Windows.of_shards((run.windows, run.time - began) for run in runs)
        return whole

    def _add_run(self, run: Run, offset: float) -> None:
        for outcome in Outcome:
            self.requests[outcome] += run.requests[outcome]
        for reason in SkipReason:
            self.skipped[reason] += run.skipped[reason]
        self._good += sum(window.good for window in run.windows)
        self._late += run.late_requests
        self._buffered += run.buffered_requests
        self._truncated += run.truncated_requests
        self._streamed &= run.streamed
        self.output_tokens += run.output_tokens
        self._incomplete += run.incomplete_requests
        self._inputs += run.inputs or 0
        self.input_tokens.add(run)
        self._conversations.add_run(run)
        self._chunk_gaps.add_run(run)
        self._errors.update(run.errors)
        self._seen |= {run.clock, run.token_source}
        if run.offered_per_second:
            gaps = sum(run.requests.values()) + run.skipped[SkipReason.IN_FLIGHT_CAP] - 1
            self._other_start = max(self._other_start, offset + gaps / run.offered_per_second)

    def add(self, entry: Entry, at: float) -> None:
        """`at` is when the request ended, or was skipped."""
        if isinstance(entry, Record):
            self.add_record(entry, at, seconds_open(entry))
        elif isinstance(entry, ConversationEnded):
            self._conversations.add_ending(entry)
        elif isinstance(entry, Skipped):
            self.skipped[entry.reason] += entry.count
            self._other_start = max(self._other_start, at)
            self._last_end = max(self._last_end, at)

    def add_record(self, record: Record, ended: float, lasted: float) -> None:
        """`lasted` is its `seconds_open`. Every request passes here, so rare cases cost a test."""
        outcome, started = record.outcome, ended - lasted
        self.requests[outcome] += 1
        if started > self._record_start:
            self._record_start = started
        if ended > self._last_end:
            self._last_end = ended
        if ended > self._last_answer and outcome is not _TIMEOUT:
            self._last_answer = ended
        # A record that another program wrote may not say whether it is good.
        good = outcome is _OK if record.good is None else record.good
        output_tokens = record.output_tokens or 0
        self._good += good
        self.output_tokens += output_tokens
        self.input_tokens.add(record)
        if record.late or record.buffered or record.truncated or record.incomplete or record.error:
            self._add_problems(record)
        if not record.stream:
            self._streamed = False
        turns = self._conversations.add_turn(record, started) if record.turn else None
        if record.detail and (output_tokens > 1 or record.detail.chunk_gaps):
            self._chunk_gaps.add(record, record.detail)
        if outcome is _OK:
            self._inputs += record.inputs or 0
            self._seen.add(record.clock)
            self._seen.add(record.token_source)
        if outcome is not _CANCELLED:
            window = self._window
            if window.requests == window.size:
                window = self._window = self._windows.open()
            window.end = self._last_end
            window.requests += 1
            window.good += good
            window.output_tokens += output_tokens
            if outcome is not _OK:
                window.failed += 1
            if outcome is _OK or outcome.timed:
                self._batch.add(latencies := _read_signals(record), turns)
                if self._windowed:
                    window.batch.add(latencies, turns)
        self._overheads.append(_read_overheads(record))
        if len(self._overheads) == BATCH_REQUESTS:
            self._count_batch()

    def _add_problems(self, record: Record) -> None:
        self._late += bool(record.late)
        self._buffered += record.buffered
        self._truncated += record.truncated
        self._incomplete += record.incomplete
        if record.error and (record.error in self._errors or len(self._errors) < MAX_ERROR_KINDS):
            self._errors[record.error] += 1

    def _count_batch(self) -> None:
        self._batch.move_to(self._histograms)
        count_columns(self._overheads, _OVERHEADS, self._histograms)
        self._overheads.clear()
        self._window.count_if_large()

    @property
    def histograms(self) -> dict[str, Histogram]:
        self._count_batch()
        return self._histograms

    def shift_times(self, seconds: float) -> None:
        """The run began `seconds` earlier than was assumed."""
        self._other_start, self._record_start = self._last_start + seconds, 0.0
        self._last_answer += seconds
        self._last_end += seconds
        self._windows.shift_times(seconds)

    @property
    def _last_start(self) -> float:
        """Of a request, whether it was sent or skipped."""
        return max(self._other_start, round(self._record_start, 6))

    @property
    def commonest_error(self) -> str | None:
        return next((error for error, _ in self._errors.most_common(1)), None)

    @property
    def busy_seconds(self) -> float:
        """Until the last start or answer. If no request succeeded, until the last one ended."""
        if self.requests[Outcome.OK]:
            return max(self._last_start, self._last_answer)
        return self._last_end

    @property
    def _attempts(self) -> int:
        return sum(self.requests.values()) + self.skipped[SkipReason.IN_FLIGHT_CAP]

    @property
    def offered(self) -> float | None:
        """The rate that the arrivals really had, which chance moves away from the one asked for."""
        if self._conversations.has_turns:
            return self._conversations.offered(self.skipped[SkipReason.IN_FLIGHT_CAP])
        gaps = self._attempts - 1
        return gaps / self._last_start if gaps > 0 and self._last_start > 0 else None

    def saturation(self, elapsed: float) -> Saturation | None:
        """For a run at a rate."""
        duration = self.histograms[DURATION.field]
        attempts, ok = self._attempts, self.requests[Outcome.OK]
        if not (ok and self.offered and duration.count and elapsed > duration.min):
            return None
        full = self.requests[Outcome.OVERLOADED] + self.skipped[SkipReason.IN_FLIGHT_CAP]
        # Later turns grow with their history, which is no sign of a queue.
        converses = self.histograms[DURATION.of_turns("first").key].count > 0
        signals = judged_signals(self._streamed, converses=converses)
        return saturation(
            offered=self.offered,
            served=ok / elapsed,
            served_at_most=(attempts - full - self.requests[Outcome.TIMEOUT])
            / (elapsed - duration.min),
            turned_away=self.requests[Outcome.OVERLOADED] / attempts,  # the cap is benchd's own
            windows=self._windows.stored(),
            signals={s: self.histograms[s.key] for s in signals if s.turns != "later"},
        )

    def chunk_gaps(self) -> ChunkGaps | None:
        """Only a live run, or a merge of results, has them."""
        return self._chunk_gaps.stored()

    def measured(self, elapsed: float, gaps: ChunkGaps | None = None) -> dict[str, Any]:
        """The measured fields of a Run."""
        attempts = sum(self.requests.values()) - self.requests[Outcome.CANCELLED]
        attempts += sum(n for reason, n in self.skipped.items() if reason.counts_against_server)
        per_second = 1 / elapsed if elapsed > 0 else 0.0
        histograms = {name: h.stored() for name, h in self.histograms.items() if h.count}
        latencies = {name: latency(histograms[name]) for name in histograms}
        input_tokens = self.input_tokens.total
        gap_histogram = gaps.histogram if gaps else None
        return {
            "requests": {str(outcome): count for outcome, count in self.requests.items()},
            "skipped": {str(reason): count for reason, count in self.skipped.items()},
            "late_requests": self._late,
            "buffered_requests": self._buffered,
            "truncated_requests": self._truncated,
            "incomplete_requests": self._incomplete,
            "errors": dict(self._errors.most_common(MAX_ERROR_KINDS)),
            # Where requests differ, the less exact one is named.
            "clock": next((c for c in ("monotonic", "kernel") if c in self._seen), None),
            "token_source": next(
                (s for s in ("chunks", "tokenizer", "server") if s in self._seen), None
            ),
            **self.input_tokens.measured(),
            "inputs": self._inputs or None,
            "inputs_per_second": self._inputs * per_second if self._inputs else None,
            "output_tokens": self.output_tokens,
            "elapsed_seconds": elapsed,
            "requests_per_second": self.requests[Outcome.OK] * per_second,
            "input_tokens_per_second": input_tokens and input_tokens * per_second,
            "output_tokens_per_second": self.output_tokens * per_second,
            "good_fraction": self._good / attempts if attempts else None,
            **{name: latencies.get(name) for name in _FIELDS},
            **self._conversations.measured(latencies),
            CHUNK_GAP: gap_histogram and latency(gap_histogram),
            "chunk_gap_count": gaps.count if gaps else 0,
            "chunk_gap_streams": gaps.streams if gaps else 0,
            "streams": gaps.all_streams if gaps else 0,
            "missed_streams": gaps.missed_streams if gaps else 0,
            "histograms": histograms | ({CHUNK_GAP: gap_histogram} if gap_histogram else {}),
            "windows": self._windows.stored(),
        }
