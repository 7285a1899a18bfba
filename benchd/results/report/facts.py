"""What was measured, in words. No I/O.

A run's settings come from a file, so any of them may be missing or have another type.
"""

from collections.abc import Sequence

from benchd.core.signals import SIGNALS, TURN_KINDS, TURN_SIGNALS
from benchd.core.text import plural, without_credentials
from benchd.core.units import describe_load, format_percent, format_seconds, format_span
from benchd.results.report.axes import format_clock
from benchd.results.scaling import level
from benchd.results.schema import Latency, Run

MOST_LISTED, MOST_LEVELS_LISTED = 3, 12
NOT_RECORDED = "not recorded"


def is_probe(run: Run) -> bool:
    """Whether the run is a probe from a daemon's records, which name no load and no settings."""
    return not (run.settings or level(run) or run.row)


def name_server(run: Run) -> str:
    return " ".join(filter(None, (run.backend, run.server_version)))


def load_of(run: Run) -> str:
    settings = run.settings
    if speed := _number(settings.get("speed")):
        return f"the trace's own timing at ×{speed:g} speed"
    if run.concurrency:
        interval = _number(settings.get("interval"))
        every = f" every {format_seconds(interval)}" if interval else ""
        return describe_load(None, run.concurrency) + every
    rate = settings.get("stages") or (run.rate and f"{run.rate:g}")
    arrival = f" ({settings['arrival']})" if settings.get("arrival") else ""
    return f"{rate} {run.rate_unit}{arrival}" if rate else ""


def lengths_of(run: Run) -> str:
    """Where the prompts are from, and how long they and the answers are."""
    settings = run.settings
    if settings.get("input_tokens"):
        parts = [f"{settings['input_tokens']} input tokens"]
    else:
        parts = [str(settings.get("dataset", "one prompt"))]
    if settings.get("output_tokens"):
        bound = (
            "up to " if "natural_length" in settings or settings.get("api") == "messages" else ""
        )
        parts.append(f"{bound}{settings['output_tokens']} output tokens")
    if not run.generates:
        parts.append(
            f"{settings.get('api', 'inputs')} in batches of {settings.get('batch_size', 1)}"
        )
    if settings.get("system"):
        parts.append("a system prompt")
    if turns := settings.get("turns"):
        think_time = _number(settings.get("think_time"))
        parts.append(
            f"{turns} turns" + (f" {format_seconds(think_time)} apart" if think_time else "")
        )
    return ", ".join(parts)


def latencies_of(run: Run) -> dict[str, tuple[str, Latency | None]]:
    """The rows of a table of percentiles by their labels, each with the name of its histogram."""
    signals = [signal for signal in SIGNALS.values() if run.streamed or not signal.needs_stream]
    if run.converses:
        signals = [each for whole in signals for each in TURN_SIGNALS if each.name == whole.name]
    rows = {signal.label: (signal.key, run.latency(signal)) for signal in signals}
    if run.chunk_gap_seconds:
        rows["Chunk gap"] = "chunk_gap_seconds", run.chunk_gap_seconds
    return rows | {"Connect": ("connect_seconds", run.connect_seconds)}


def chunk_gap_sample(run: Run) -> str:
    """Empty unless some streams were outside the sample whose chunks were all timed."""
    timed, streams = run.chunk_gap_streams, run.streams
    if timed >= streams:
        return ""
    source = (
        f"The chunk gaps are estimated from {timed:,} of the {plural(streams, 'stream')}, "
        "so a rare stall may be missing."
    )
    if not timed:
        source = f"There are no chunk gaps: none of the {plural(streams, 'stream')} was sampled."
    return f"{source} --time-every-chunk times them all, and takes more CPU."


def conversation_endings(run: Run) -> str:
    words = {"context_full": "ended at the context's limit", "cancelled": "unfinished"}
    counts = [f"{n:,} {words.get(ending, ending)}" for ending, n in run.conversations.items() if n]
    return ", ".join(counts) or "none ended"


def cached_share(run: Run) -> str:
    """Empty if the server does not say what it found in its cache."""
    if run.cached_fraction is None:
        return ""
    if not run.converses:
        return f"{format_percent(run.cached_fraction)} of the tokens"
    shares = {kind: getattr(run.turns(kind), "cached_fraction", None) for kind in TURN_KINDS}
    return ", ".join(
        f"{format_percent(share)} in {kind} turns"
        for kind, share in shares.items()
        if share is not None
    )


def slo_of(run: Run) -> dict[str, float]:
    """The bound in seconds, by the name of each signal that has one."""
    slo = run.settings.get("slo")
    bounds = {name: _number(slo.get(name)) for name in SIGNALS} if isinstance(slo, dict) else {}
    return {name: bound for name, bound in bounds.items() if bound}


def facts_of(runs: Sequence[Run]) -> dict[str, str]:
    """What one run measured, or several together."""
    if not runs:
        return {}
    are_probes = all(map(is_probe, runs))
    first, last = min(run.time for run in runs), max(end_of(run) for run in runs)
    is_period = len(runs) > 1 or are_probes
    return {
        "Date": _period(first, last) if is_period else format_clock(first),
        "URL": _listed([without_credentials(run.url) for run in runs if not is_probe(run)]),
        "Model": _listed([run.model or "unknown" for run in runs]),
        "Server": _listed([name_server(run) or "unknown" for run in runs]),
        "Image": _listed([run.row.image for run in runs if run.row]),
        "Workload": _listed([_workload(run) for run in runs]),
        "Load": "" if are_probes else _loads(runs),
        "Length": _length(runs, last - first if are_probes else None),
        "SLO": "" if are_probes else _listed([_slo(run) for run in runs]),
        "benchd": _listed([run.benchd_version for run in runs if run.settings]),
    }


def have_same_workload(runs: Sequence[Run]) -> bool:
    """As far as their settings were recorded."""
    return len({_workload(run) for run in runs if run.settings}) <= 1


def end_of(run: Run) -> float:
    """The Unix time at which the run's last request ended."""
    return run.time + max([run.elapsed_seconds, *(window.end_seconds for window in run.windows)])


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e18 else None


def _listed(values: Sequence[str]) -> str:
    different = list(dict.fromkeys(filter(None, values)))
    if len(different) > MOST_LISTED:
        return f"{'; '.join(different[:2])}; and {len(different) - 2:,} others"
    return "; ".join(different)


def _period(first: float, last: float) -> str:
    start, end = format_clock(first), format_clock(last)
    day = start.split()[0]
    return f"{start.removesuffix(' UTC')} to {end.removeprefix(f'{day} ')}"


def _workload(run: Run) -> str:
    """The texts of prompts and of extra fields are left out, since a report is passed around."""
    settings = run.settings
    if not settings:
        return "" if is_probe(run) else NOT_RECORDED
    parts = [lengths_of(run), "streamed" if run.streamed else "not streamed"]
    if settings.get("prefix_tokens"):
        groups = f" in {settings['prefix_groups']} groups" if settings.get("prefix_groups") else ""
        parts.append(f"{settings['prefix_tokens']} tokens of shared prefix{groups}")
    if settings.get("batch_size") and run.generates:
        parts.append(f"batches of {settings['batch_size']}")
    extras = {
        "repeat": "repeated prompts",
        "warm_system": "warm system messages",
        "images": "with images",
        "audio": "with audio",
        "models": "a mix of models",
        "cancel": "with cancellations",
        "extra": "with extra fields",
    }
    return ", ".join(parts + [words for name, words in extras.items() if settings.get(name)])


def _loads(runs: Sequence[Run]) -> str:
    loads = [load_of(run) for run in runs if not is_probe(run)]
    # The levels of a sweep differ only in the number that their descriptions start with.
    levels = [f"{each:g}" for each in sorted({level(run) for run in runs})]
    units = {load.partition(" ")[2].replace("users", "user") for load in loads}
    if len(levels) == 1 or len(units) > 1 or "0" in levels:
        return _listed(loads)
    highest = load_of(max(runs, key=level))
    if len(levels) > MOST_LEVELS_LISTED:
        return f"{len(levels):,} levels from {levels[0]} to {highest}"
    return f"{', '.join(levels[:-1])} and {highest}"


def _length(runs: Sequence[Run], period: float | None) -> str:
    """`period` is for probes, which run at the same time, so that their lengths do not add up."""
    requests = plural(sum(sum(run.requests.values()) for run in runs), "request")
    seconds = sum(run.elapsed_seconds for run in runs) if period is None else period
    text = f"{format_span(seconds)}, {requests}"
    if len(runs) > 1:
        return f"{text} in {plural(len(runs), 'run' if period is None else 'probe')}"
    warmup = _number(runs[0].settings.get("warmup"))
    return f"{text}, after a warm-up of {format_span(warmup)}" if warmup else text


def _slo(run: Run) -> str:
    if "slo" not in run.settings:
        return NOT_RECORDED
    slo = slo_of(run)
    bounds = [
        f"{signal.label} at most {format_seconds(slo[name])}"
        for name, signal in SIGNALS.items()
        if name in slo
    ]
    good = "every complete answer" if run.incomplete_requests else "every successful request"
    return ", ".join(bounds) or f"none, so {good} is good"
