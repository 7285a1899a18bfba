"""The notes below a table: what a reader of a run's figures must be told in words. No I/O."""

from benchd.core.record import BUFFERED_NOTE, INCOMPLETE_NOTE, TRUNCATED_NOTE, Outcome, SkipReason
from benchd.core.signals import judged_signals
from benchd.core.text import plural
from benchd.core.units import format_duration, format_percent
from benchd.results.report.facts import chunk_gap_sample
from benchd.results.schema import Run, Saturation
from benchd.results.shortfall import HICCUP_REQUESTS, LEAST_TOGETHER, MOST_UNSENT, waiting_share

LENGTH_TOLERANCE = 0.05
MOST_LATE = 0.05  # of the requests, before the note says what to do about it
LEAST_LAG_SHOWN = 0.01  # seconds; a request with less was late for another reason
MOST_UNFINISHED = 0.2  # of the conversations, which leaves the load about 10% short
_SEQUENCE_FIELDS = ("n", "num_return_sequences", "beam_width")


def notes_on(run: Run, brief: bool = False) -> list[str]:
    """`brief` is for a table of many runs, which marks the rest itself."""
    notes = [f"{count:,} × {error}" for error, count in list(run.errors.items())[:3]]
    if (limit := run.exceeded_error_rate) is not None:
        verdict, recent = ("Stopped early", "recent ") if run.stopped_early else ("Failed", "")
        notes.append(
            f"{verdict}: more than {format_percent(limit)} of the {recent}requests failed, or were "
            "skipped at the in-flight cap (--max-error-rate)."
        )
    notes += filter(None, [run.dataset_reading, *run.dataset_notes])
    if run.calibration_note:
        notes.append(f"{run.calibration_note[0].upper()}{run.calibration_note[1:]}.")
    if run.interrupted:
        notes.append("Interrupted: the requests that were still open count only with their tokens.")
    if capped := run.skipped[SkipReason.IN_FLIGHT_CAP]:
        notes.append(f"Skipped at the in-flight cap, and so not good: {plural(capped, 'request')}.")
    if backed_off := run.skipped[SkipReason.BACKOFF]:
        notes.append(f"Withheld by back-off, and so not good: {plural(backed_off, 'request')}.")
    if run.stable is False and not brief:
        notes.append(
            "Unstable: no three windows in a row agreed, so the figures cover the whole run."
        )
    elif run.stable and not brief:
        notes.append("Stable: the figures cover only the last three windows, which agreed.")
    notes += _split(run) + _own_lateness(run, brief) + _lengths(run) + _turns(run)
    if not brief and (sample := chunk_gap_sample(run)):
        notes.append(sample)
    notes += _energy(run)
    return notes if brief else (_saturation(run) or _only_timeouts(run)) + notes


def _split(run: Run) -> list[str]:
    if (split := run.split) is None:
        return []
    if split.shard is not None:
        return [f"This is only shard {split.shard}/{split.shards}; `benchd report` merges them."]
    if split.together is not None and split.together < LEAST_TOGETHER:
        return [
            f"The {split.shards} shards ran together for only {split.together:.0%} of the time. "
            "For the rest, the server got less load than you asked for. "
            + ("Start them later, or run for longer." if split.start_at else "Use --start-at.")
        ]
    return []


def _own_lateness(run: Run, brief: bool) -> list[str]:
    notes = []
    if run.late_requests and not brief:
        longest = run.lag_seconds.max if run.lag_seconds else 0
        lag = f" (lag up to {format_duration(longest)})" if longest >= LEAST_LAG_SHOWN else ""
        notes.append(
            f"benchd itself was late for {run.late_requests:,} of {sum(run.requests.values()):,} "
            f"requests{lag}. A latency is left out if that made it too uncertain."
        )
    if skipped := run.skipped[SkipReason.LATE]:
        notes.append(
            f"benchd itself fell behind and skipped {plural(skipped, 'request')}, so the server "
            f"got less load than you asked for. {_more_cores(run)}"
        )
    elif (waited := waiting_share(run)) > MOST_UNSENT:
        notes.append(
            f"benchd itself fell behind and kept its users waiting for {waited:.0%} of the time, "
            f"so the server got less load than you asked for. {_more_cores(run)}"
        )
    elif notes and run.late_requests > MOST_LATE * sum(run.requests.values()) > HICCUP_REQUESTS:
        notes[-1] += f" {_more_cores(run)}"
    if missed := run.missed_streams:
        notes.append(
            f"{plural(missed, 'stream')} ended sooner than expected, so benchd noticed up to 1 s "
            "late and has no TPOT for that. --time-every-chunk avoids it."
        )
    if unsent := run.skipped[SkipReason.RESOURCES]:
        notes.append(
            f"benchd itself ran out of file descriptors or local ports and skipped "
            f"{plural(unsent, 'request')}. Raise `ulimit -n`, or use --reuse-connections."
        )
    return notes


def _more_cores(run: Run) -> str:
    if not run.settings:  # a daemon's records
        return "Give benchd a core of its own."
    if run.missed_streams > run.late_requests / 2:
        return "Use --time-every-chunk."
    if run.workers == 1:
        return "Give benchd a core of its own, or use several cores with --workers."
    return (
        f"Give each of its {run.workers} workers a core of its own. Then raise --workers, or use "
        "several machines with --shard."
    )


def _lengths(run: Run) -> list[str]:
    ok = run.ok_requests
    if not ok:
        return []
    notes = []
    if run.token_source == "chunks":
        notes.append("The server reports no token counts, so each chunk was counted as one token.")
    for count, note in (
        (run.buffered_requests, BUFFERED_NOTE),
        (run.truncated_requests, TRUNCATED_NOTE),
        (run.incomplete_requests, INCOMPLETE_NOTE),
    ):
        if count:
            notes.append(f"For {count:,} of {plural(ok, 'response')}, {note}.")
    plain = not run.settings.keys() & {"images", "audio", "batch_size", "natural_length"}
    sequences = _sequences(run)
    if not (plain and sequences and ok == sum(run.requests.values())):
        return notes
    means = {"input": (run.input_tokens or 0) / ok, "output": run.output_tokens / ok / sequences}
    if run.converses or "system" in run.settings or run.settings.get("api") == "rerank":
        # These add to the prompt that was asked for.
        del means["input"]
    for kind, mean in means.items():
        asked = run.settings.get(f"{kind}_tokens")
        if mean and isinstance(asked, int) and abs(mean - asked) > LENGTH_TOLERANCE * asked:
            notes.append(f"Requests had {mean:,.0f} {kind} tokens, not the {asked:,} asked for.")
    return notes


def _turns(run: Run) -> list[str]:
    notes = []
    if full := run.conversations.get("context_full"):
        notes.append(
            f"{plural(full, 'conversation')} ended early, at the limit of the server's context: "
            "the next turn would not fit, or the server refused it or dropped some history."
        )
    begun, ended = run.first_turns.ok_requests if run.first_turns else 0, run.ended_conversations
    # Conversations that pile up on a saturated server have a note of their own.
    is_comparable = run.rate and not (run.saturation or run.interrupted)
    if is_comparable and begun - ended > max(MOST_UNFINISHED * begun, 1):
        notes.append(
            f"The load was still building up: {begun:,} conversations began, and {ended:,} "
            "ended. For the full load, give a --warmup as long as a conversation."
        )
    elif begun and begun == run.ok_requests and not ended:
        notes.append("No conversation reached its second turn. Run for longer.")
    if run.later_turns and run.later_turns.ok_requests and run.cached_fraction is None:
        notes.append(
            "The server does not report cached tokens. vLLM does with "
            "--enable-prompt-tokens-details, and SGLang with --enable-cache-report."
        )
    return notes


def _sequences(run: Run) -> int | None:
    """How many answers each request asked for. Records have only a digest of the extra fields."""
    extra = run.settings.get("extra") or {}
    if not isinstance(extra, dict):
        return None
    counts = (extra.get(name) for name in _SEQUENCE_FIELDS)
    return max((count for count in counts if isinstance(count, int) and count > 0), default=1)


def _energy(run: Run) -> list[str]:
    if (energy := run.energy) is None:
        return []
    if energy.problem:
        return [f"No energy figure: {energy.problem}."]
    if energy.basis == "server" and not energy.basis_tokens:
        return [
            "No joules per token: the server's metrics count far fewer tokens than benchd received."
        ]
    if energy.basis == "server":
        notes = ["Energy is divided by the server's own count of tokens, for all its users."]
    else:
        notes = [
            "Energy is divided by benchd's own tokens, as the server's count could not be read. "
            "Any other work on the GPU is charged to them."
        ]
    if energy.idle_watts is None:
        notes.append("The GPU was never seen idle. For figures above idle, give --idle-watts.")
    return notes


def _only_timeouts(run: Run) -> list[str]:
    timeouts = run.requests[Outcome.TIMEOUT]
    if run.settings and not run.ok_requests and 0 < timeouts == run.failed_requests:
        return [
            "Every request timed out. Either --timeout is shorter than a reply, or the server is "
            "hung, or it is too busy with this load or an earlier one."
        ]
    return []


def _saturation(run: Run) -> list[str]:
    if (found := run.saturation) is None:
        return []
    served = f"can sustain about {found.sustained_per_second:.2g}."
    if run.sustained_rate is None:
        served = (
            f"finished {found.sustained_per_second:.2g} in time. It may sustain more, since its "
            "work on requests that time out is wasted."
        )
    return [
        f"The server is saturated: it was offered {found.offered_per_second:.3g} requests per "
        f"second and {served} {_symptom(run, found)}"
    ]


def _symptom(run: Run, found: Saturation) -> str:
    if found.cause == "refusing":
        return "The other requests are turned away."
    signal = judged_signals(run.streamed, converses=run.converses)[0]
    if found.cause == "slower_decode" or not (latency := run.latency(signal)):
        return "Its tokens slow down as requests pile up."
    # Without streaming, a wait in the queue cannot be told from slower tokens.
    spent = "queueing" if signal.needs_stream else "queueing, or sharing the server"
    outlook = ", which grows with the length of the run."
    if run.requests[Outcome.OVERLOADED]:
        outlook = ". Requests that find the queue full are turned away."
    elif run.requests[Outcome.TIMEOUT] or run.skipped[SkipReason.IN_FLIGHT_CAP]:
        outlook = "."
    return (
        f"The time is spent {spent}: about {format_duration(found.queue_seconds or 0)} of "
        f"the mean {signal.noun} of {format_duration(latency.mean)}{outlook}"
    )
