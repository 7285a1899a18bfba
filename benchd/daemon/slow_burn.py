"""Notices a probe that misses its objective by a little, but steadily. No I/O.

One long window would blame the hours after an outage for the outage. So requests are counted in
*periods*, each of at least PERIOD_SECONDS and of enough requests for the objective to allow one
miss. A period that is as bad as an outage is left out, since that is reported by itself.

The burn begins when BEGINS_AT of the last KEPT_PERIODS have missed the objective. It ends when no
more than ENDS_AT have, or after CLEAN_PERIODS in a row have met it. The gap between those limits
keeps a share that is near the objective from flapping.
"""

from msgspec import Struct

PERIOD_SECONDS = 600.0
KEPT_PERIODS, BEGINS_AT, ENDS_AT, CLEAN_PERIODS = 12, 8, 4, 4
_ROUNDING = 1e-9  # 1 - 0.99 is a little more than 0.01, and 1 - 0.9 a little less than 0.1


class SlowBurn(Struct):
    """The misses and the requests of each recent period, and whether they make a steady burn."""

    periods: list[tuple[int, int]] = []  # the oldest first
    is_active: bool = False
    open_misses: int = 0
    open_requests: int = 0
    open_seconds: float = 0.0

    def clear(self) -> None:
        self.periods, self.is_active = [], False
        self._open_period()

    def add(
        self, is_miss: bool, count: int, elapsed: float, objective: float, outage_share: float
    ) -> None:
        """Takes `count` requests, which came `elapsed` seconds after the last."""
        self.open_requests += count
        self.open_misses += count * is_miss
        self.open_seconds += elapsed
        budget = 1 - objective + _ROUNDING
        if self.open_seconds >= PERIOD_SECONDS and self.open_requests * budget >= 1:
            if self.open_misses <= outage_share * self.open_requests:
                self._close_period(budget)
            self._open_period()

    def _open_period(self) -> None:
        self.open_misses, self.open_requests, self.open_seconds = 0, 0, 0.0

    def _close_period(self, budget: float) -> None:
        self.periods = [*self.periods, (self.open_misses, self.open_requests)][-KEPT_PERIODS:]
        missed = [misses > budget * requests for misses, requests in self.periods]
        if not self.is_active:
            self.is_active = sum(missed) >= BEGINS_AT and missed[-1]
        elif sum(missed) <= ENDS_AT or not any(missed[-CLEAN_PERIODS:]):
            self.periods, self.is_active = [], False

    def totals(self) -> tuple[int, int]:
        """The misses and the requests of all the kept periods."""
        return sum(misses for misses, _ in self.periods), sum(count for _, count in self.periods)
