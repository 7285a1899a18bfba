"""Describes an alarm in one sentence, for the log, the status page and `benchd replay`."""

from collections.abc import Sequence

from benchd.core.signals import SIGNALS, SignalName

# Each cause in the present tense, and in the past tense.
CAUSES = {
    "queueing": ("requests are queueing", "requests were queueing"),
    "slower_prefill": ("prefill is slower", "prefill was slower"),
    "slower_decode": ("decoding is slower", "decoding was slower"),
    "cold_cache": ("the prefix cache is cold", "the prefix cache was cold"),
    "full_cache": ("the KV cache is full", "the KV cache was full"),
    "gpu_throttling": ("the GPU is throttled", "the GPU was throttled"),
    "power_limit": ("the GPU's power limit is lower", "the GPU's power limit was lower"),
    "network": ("the network, or a proxy, is slower", "the network, or a proxy, was slower"),
    "unknown": ("the cause is unknown", "the cause was unknown"),
}


def describe(
    signal: SignalName,
    ratio: float,
    cause: str,
    since: str | None,
    evidence: Sequence[str] = (),
    past: bool = False,
) -> str:
    """For example: "TTFT is ×2.00 its baseline since version 2: prefill is slower"."""
    present_cause, past_cause = CAUSES[cause]
    verb, explanation = ("was", past_cause) if past else ("is", present_cause)
    text = f"{SIGNALS[signal].label} {verb} ×{ratio:.2f} its baseline"
    if since:
        text += f" since {since}"
    text += f": {explanation}"
    if evidence:
        text += f" ({'; '.join(evidence)})"
    return text
