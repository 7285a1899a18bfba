"""Folds a run's records into its result, in memory that does not grow with the run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from benchd.core.events import (
    ConversationEnded,
    Entry,
    Skipped,
)
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.runs import ChunkGaps
from benchd.core.signals import (
    DURATION,
    SIGNALS,
    TTFT,
    judged_signals,
)
from benchd.core.stored_histogram import StoredHistogram
from benchd.results.chunk_gaps import CHUNK_GAP, GapCounts
from benchd.results.earliest import EarliestRequests
from benchd.results.histogram import FINE, Histogram, RefinedHistogram, latency, merged
from benchd.results.request_batch import (
    BATCH_REQUESTS,
    FIELDS,
    KEYS,
    RequestBatch,
)
from benchd.results.saturation import (
    EARLY_COUNTS,
    LEAST_REQUESTS,
    cause_of_shards,
    saturation_cause,
)
from benchd.results.schema import Run, Saturation, Window
from benchd.results.turns import ConversationCounts, InputTokens
from benchd.results.windows import Windows

MAX_ERROR_KINDS = 10
# The summary of a probe keeps so many requests as they are, in less memory than their histograms.
MOST_KEPT_REQUESTS = 2048

# What a result is for. Only one for a `file` can be stored or merged: for a `table` it has no
# windows, for `plots` only what is drawn of them, and for either its histograms may be views.
Purpose = Literal["file", "plots", "table"]

_DURATIONS = [name for name in KEYS if name.endswith(DURATION.field)]
# Looking up a member of an enum is slow, and every request would do it several times.
_OK, _TIMEOUT = Outcome.OK, Outcome.TIMEOUT


def seconds_open(record: Record) -> float:
    """From the start of the attempt to its end, as nearly as the record tells."""
    if record.detail:
        return record.detail.ended_after
    return (record.connect_seconds or 0) + (record.duration_seconds or record.ttft_seconds or 0)


class Summary:
    """The counts and histograms of one run. Times are seconds since the run began."""

    def __init__(
        self, purpose: Purpose = "file", of_probe: bool = False, judges_saturation: bool = True
    ) -> None:
        """A file may hold thousands of a daemon's probes, so the summary `of_probe` is cheaper.

        Its durations are not refined, which takes up to a megabyte. And since it holds no event
        loop, it keeps its first requests as they are, and counts them at once if no more come.
        """
        self.requests = dict.fromkeys(Outcome, 0)
        self.skipped = dict.fromkeys(SkipReason, 0)
        self._histograms = {name: Histogram() for name in KEYS}
        if not of_probe:
            self._histograms |= {name: RefinedHistogram() for name in _DURATIONS}
        self._purpose = purpose
        self._uncounted = RequestBatch()  # the requests that are in no histogram yet
        self._added_up = 0  # those of them that are in the totals and the windows
        self._keeps_all, self._room = of_probe, MOST_KEPT_REQUESTS if of_probe else BATCH_REQUESTS
        self._good = self._late = self._output_tokens = self._inputs = 0
        self._buffered = self._truncated = self._incomplete = 0
        self._input_tokens, self._conversations = InputTokens(), ConversationCounts()
        self._chunk_gaps = GapCounts()
        self._errors: Counter[str] = Counter()
        self._seen: set[str | None] = set()  # the clocks and token sources of ok requests
        self._last_answer = self._last_end = 0.0
        # Rounding is slow, so the last start of a record is kept apart until it is read.
        self._record_start = self._other_start = 0.0
        self._streamed = True
        self._windows = Windows()
        self._earliest = EarliestRequests(max(EARLY_COUNTS) if judges_saturation else 0)
        self._saturation_of_shards: list[Saturation | None] = []

    @classmethod
    def of_shards(cls, runs: Sequence[Run]) -> "Summary":
        """As if one process had seen all their requests."""
        whole, began = cls(), min(run.time for run in runs)
        for run in runs:
            whole._add_run(run, run.time - began)
        for name in KEYS:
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
        self._output_tokens += run.output_tokens
        self._incomplete += run.incomplete_requests
        self._inputs += run.inputs or 0
        self._input_tokens.add(run)
        self._conversations.add_run(run)
        self._chunk_gaps.add_run(run)
        self._errors.update(run.errors)
        self._seen |= {run.clock, run.token_source}
        self._saturation_of_shards.append(run.saturation)
        if run.offered_per_second:
            gaps = sum(run.requests.values()) + run.skipped[SkipReason.IN_FLIGHT_CAP] - 1
            self._other_start = max(self._other_start, offset + gaps / run.offered_per_second)

    def add(self, entry: Entry, at: float) -> None:
        """`at` is when the request ended, or was skipped."""
        if isinstance(entry, ConversationEnded):
            self._conversations.add_ending(entry)
        elif isinstance(entry, Record):
            self.add_record(entry, at, seconds_open(entry))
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
        if record.time < self._earliest.started_before:
            self._earliest.add(record)
        if record.late or record.buffered or record.truncated or record.incomplete or record.error:
            self._add_problems(record)
        if not record.stream:
            self._streamed = False
        if record.turn == 1:
            self._conversations.add_start(started)
        if record.detail and ((record.output_tokens or 0) > 1 or record.detail.chunk_gaps):
            self._chunk_gaps.add(record, record.detail)
        if outcome is _OK:
            self._inputs += record.inputs or 0
            self._seen.add(record.clock)
            self._seen.add(record.token_source)
        self._uncounted.add(record, self._last_end)
        self._room -= 1
        if not self._room:
            self._count_batch()

    def _add_problems(self, record: Record) -> None:
        self._late += bool(record.late)
        self._buffered += record.buffered
        self._truncated += record.truncated
        self._incomplete += record.incomplete
        if record.error and (record.error in self._errors or len(self._errors) < MAX_ERROR_KINDS):
            self._errors[record.error] += 1

    def _count_batch(self) -> None:
        self._add_up()
        for key, values in self._uncounted.latencies(FIELDS).items():
            self._histograms[key].add_all(values)
        self._uncounted, self._added_up = RequestBatch(), 0
        self._keeps_all, self._room = False, BATCH_REQUESTS

    def _add_up(self) -> None:
        """Brings the totals and the windows up to date."""
        added = self._uncounted.rows(self._added_up, len(self._uncounted))
        if not added:
            return
        self._added_up += len(added)
        self._good += added.good_requests
        self._output_tokens += added.output_tokens
        for kind, totals in added.totals().items():
            if kind:
                self._conversations.add_turns(kind, totals)
            else:
                self._input_tokens.add(totals)
        if self._purpose != "table":
            has_cancelled = self.requests[Outcome.CANCELLED]
            self._windows.add(added.without_cancelled() if has_cancelled else added)

    def _measured_histograms(self) -> dict[str, StoredHistogram]:
        if not self._keeps_all:
            return {key: each.stored() for key, each in self.histograms.items() if each.count}
        if self._purpose == "file":
            return self._uncounted.histograms(FIELDS, FINE)
        return self._uncounted.histogram_views(FIELDS, FINE)

    def _measured_windows(self, has_ttft: bool) -> list[Window]:
        if self._purpose == "plots":
            signals = judged_signals(stream=True) if has_ttft else SIGNALS.values()
            return self._windows.plotted([signal.field for signal in signals])
        return self._windows.stored()

    @property
    def histograms(self) -> dict[str, Histogram]:
        self._count_batch()
        return self._histograms

    @property
    def input_tokens(self) -> InputTokens:
        self._add_up()
        return self._input_tokens

    @property
    def output_tokens(self) -> int:
        self._add_up()
        return self._output_tokens

    def shift_times(self, seconds: float) -> None:
        """The run began `seconds` earlier than was assumed."""
        self._other_start, self._record_start = self._last_start + seconds, 0.0
        self._last_answer += seconds
        self._last_end += seconds
        self._add_up()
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
        self._add_up()
        if self._conversations.has_turns:
            return self._conversations.offered(self.skipped[SkipReason.IN_FLIGHT_CAP])
        gaps = self._attempts - 1
        return gaps / self._last_start if gaps > 0 and self._last_start > 0 else None

    def saturation(self, elapsed: float, whole: "Summary | None" = None) -> Saturation | None:
        """For a run at a rate, or for the stable part of the `whole` run.

        A timeout or a cap may have levelled the waits off by then. Only the whole shows their rise.
        """
        overloaded, timed_out = self.requests[Outcome.OVERLOADED], self.requests[Outcome.TIMEOUT]
        attempts, answered = self._attempts, sum(self.requests.values()) - overloaded - timed_out
        whole = whole or self
        duration, offered = whole.histograms[DURATION.field], self.offered
        ok = whole.requests[Outcome.OK]
        # The time of a stable part already leaves out the wait for its last request.
        serving_seconds = elapsed - duration.min if whole is self else elapsed
        if sum(self.requests.values()) - self.requests[Outcome.CANCELLED] < LEAST_REQUESTS:
            return None
        if not (ok and offered and duration.count and serving_seconds > 0):
            return None
        # Later turns grow with their history, which is no sign of a queue.
        converses = whole.histograms[DURATION.of_turns("first").key].count > 0
        signals = [s for s in judged_signals(self._streamed, None, converses) if s.turns != "later"]
        if self._saturation_of_shards:
            cause = cause_of_shards(self._saturation_of_shards)
        else:
            cause = saturation_cause(
                offered=offered,
                answered=answered,
                sending_seconds=self._last_start,
                serving_seconds=serving_seconds,
                turned_away=overloaded / attempts,  # the cap on open requests is benchd's own
                timed_out=timed_out / attempts,
                mean_tokens=whole.output_tokens / ok,
                earliest=whole._earliest,
                signals={signal: whole.histograms[signal.key] for signal in signals},
            )
        waits, least_wait = self.histograms[signals[0].key], whole.histograms[signals[0].key].min
        has_queue = cause == "queueing" and waits.count
        queue_seconds = waits.sum / waits.count - least_wait if has_queue else None
        sustained = self.requests[Outcome.OK] / elapsed
        return cause and Saturation(cause, offered, sustained, queue_seconds)

    def chunk_gaps(self) -> ChunkGaps | None:
        """Only a live run, or a merge of results, has them."""
        return self._chunk_gaps.stored()

    def measured(self, elapsed: float, gaps: ChunkGaps | None = None) -> dict[str, Any]:
        """The measured fields of a Run."""
        self._add_up()
        attempts = sum(self.requests.values()) - self.requests[Outcome.CANCELLED]
        attempts += sum(n for reason, n in self.skipped.items() if reason.counts_against_server)
        per_second = 1 / elapsed if elapsed > 0 else 0.0
        histograms = self._measured_histograms()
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
            **{name: latencies.get(name) for name in FIELDS},
            **self._conversations.measured(latencies),
            CHUNK_GAP: gap_histogram and latency(gap_histogram),
            "chunk_gap_count": gaps.count if gaps else 0,
            "chunk_gap_streams": gaps.streams if gaps else 0,
            "streams": gaps.all_streams if gaps else 0,
            "missed_streams": gaps.missed_streams if gaps else 0,
            "histograms": histograms | ({CHUNK_GAP: gap_histogram} if gap_histogram else {}),
            "windows": self._measured_windows(has_ttft=TTFT.field in histograms),
        }
