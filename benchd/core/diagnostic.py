"""A round of diagnostic requests, and the parts of TTFT that follow from its times.

A round has four requests. The last three ask for one token each.

- A round trip that generates nothing, which takes only the network's time.
- A minimal prompt, which adds the server's fixed cost and any time in its queue.
- A long prompt, which adds the prefill of its extra tokens.
- The long prompt again, which is quick if the server's prefix cache works.
"""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from benchd.core.record import Outcome

# Under this share of the minimal prompt's time, the long prompt's extra time is mostly noise.
LEAST_EXTRA_SHARE = 0.5


class TtftSplit(NamedTuple):
    """The parts of TTFT. One that the round could not measure is None."""

    network_seconds: float | None = None
    fixed_seconds: float | None = None  # includes the time in the server's queue
    prefill_seconds: float | None = None  # for each prompt token
    cache_saving: float | None = None  # the share of the prefill that repeating a prompt saves


class Diagnostic(
    Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", tag="diagnostic"
):
    """One round. A request that was not sent, or that failed, has no time."""

    time: Annotated[float, Meta(ge=0, lt=1e11)]  # when the round ended
    target: str
    probe: str  # the probe whose API, headers and shared prefix the requests used
    outcome: Outcome  # of the last request that was sent
    server_seconds: float = 0.0  # how long the round's prompts occupied the server
    round_trip_seconds: float | None = None
    minimal_seconds: float | None = None
    long_seconds: float | None = None
    repeated_seconds: float | None = None
    minimal_tokens: int | None = None  # those of its tokens that the server says were not cached
    # How much longer the long prompt was. Both are absent while its length is being chosen.
    extra_words: int | None = None
    extra_tokens: int | None = None
    error: str | None = None

    @property
    def was_late(self) -> bool:
        """Whether benchd's own delay cost it one of the times of its prompts."""
        times = self.minimal_seconds, self.long_seconds, self.repeated_seconds
        return bool(self.extra_tokens) and self.outcome is Outcome.OK and None in times

    @property
    def extra_seconds(self) -> float | None:
        """How much longer the long prompt took. A queue can make that negative."""
        if self.long_seconds is None or self.minimal_seconds is None or not self.extra_tokens:
            return None
        return self.long_seconds - self.minimal_seconds

    def split(self) -> TtftSplit:
        network, minimal, extra = self.round_trip_seconds, self.minimal_seconds, self.extra_seconds
        if minimal is None:
            return TtftSplit(network)
        fixed, prefill, saving = minimal - (network or 0.0), None, None
        if extra and self.extra_tokens and extra > LEAST_EXTRA_SHARE * fixed > 0:
            prefill = extra / self.extra_tokens
            fixed -= prefill * (self.minimal_tokens or 0)
        if extra and prefill and self.repeated_seconds is not None:
            saving = min(max(1 - (self.repeated_seconds - minimal) / extra, 0.0), 1.0)
        return TtftSplit(network, max(fixed, 0.0), prefill, saving)
