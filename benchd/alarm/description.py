"""An alarm in a sentence."""

from collections.abc import Sequence

CAUSES = {
    "queueing": "requests are queueing",
    "slower_prefill": "prefill is slower",
    "slower_decode": "decoding is slower",
    "cold_cache": "the prefix cache is cold",
    "full_cache": "the KV cache is full",
    "gpu_throttling": "the GPU is throttled",
    "power_limit": "the GPU's power limit is lower",
    "network": "the network, or a proxy, is slower",
    "unknown": "the cause is unknown",
}


def describe(
    signal: str,
    ratio: float,
    cause: str,
    since: str | None,
    evidence: Sequence[str] = (),
    past: bool = False,
) -> str:
    text = f"{signal.upper()} is ×{ratio:.2f} its baseline{f' since {since}' if since else ''}: "
    text += CAUSES[cause]
    if past:
        text = text.replace(" is ", " was ").replace(" are ", " were ")
    return text + (f" ({'; '.join(evidence)})" if evidence else "")
