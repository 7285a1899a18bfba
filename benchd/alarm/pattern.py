"""Learns the slowdowns that come and go at the same hours, such as office hours or a nightly job.

Time is cut into slots of SLOT_SECONDS. A pattern holds, for each slot of the last KEPT_DAYS in
which the server was slow and then recovered, how slow it was. The *allowance* of a slot is the
slowdown that the same time of day has reached on two earlier days:

- on any two of the last seven days, unless this day of the week is known to be an exception, or
- on this day of the week in both of the last two weeks.

A slowdown need not be punctual, so each earlier day counts with its highest slot within a margin.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import repeat

from msgspec import Struct

SLOT_SECONDS = 900
SLOTS_PER_DAY = 86_400 // SLOT_SECONDS
WEEK = 7
KEPT_DAYS = 2 * WEEK + 1
# The margins in slots: for no alarm, and for no page. The second covers daylight saving time.
PUNCTUAL, ROUGHLY = 1, 5
EDGE_SLOTS = 2 * PUNCTUAL + 1  # the margin on either side of the slot in which a slowdown ends
LONGEST_SLOWDOWN_SECONDS = 23 * 3600.0  # a longer one does not come and go with the day
DIGITS = 3
KEPT_ALLOWANCES = 8


def slot_of(time: float) -> int:
    return int(time // SLOT_SECONDS)


class Pattern(Struct, dict=True):
    """The excess of one statistic over its level, in each past slot in which it was slow."""

    slots: dict[int, float] = {}

    def add(self, slots: Mapping[int, float]) -> None:
        for slot, excess in slots.items():
            self.slots[slot] = max(round(excess, DIGITS), self.slots.get(slot, 0.0))
            self._allowances.clear()

    def forget_before(self, slot: int) -> None:
        """Drops what can no longer matter at this slot."""
        oldest = slot - KEPT_DAYS * SLOTS_PER_DAY
        if self.slots and min(self.slots) < oldest:
            self.slots = {each: excess for each, excess in self.slots.items() if each >= oldest}
            self._allowances.clear()

    def allowance(self, slot: int, margin: int = PUNCTUAL) -> float:
        if not self.slots:
            return 0.0
        known = self._allowances
        if (slot, margin) not in known:
            if len(known) == KEPT_ALLOWANCES:
                known.clear()
            known[slot, margin] = self._work_out_allowance(slot, margin)
        return known[slot, margin]

    @cached_property
    def _allowances(self) -> dict[tuple[int, int], float]:
        """By slot and margin. Every block of a slot asks for the same few."""
        return {}

    def _work_out_allowance(self, slot: int, margin: int) -> float:
        if min(self.slots) > slot - 2 * SLOTS_PER_DAY + margin:
            return 0.0  # it takes two earlier days

        def on(days_ago: Iterable[int]) -> list[float]:
            """The excess on each of those days, the highest first."""
            excess = (self._near(slot - days * SLOTS_PER_DAY, margin) for days in days_ago)
            return sorted(excess, reverse=True)

        same_weekday = on((WEEK, 2 * WEEK))
        allowance = max(on(range(1, WEEK + 1))[1], min(same_weekday))
        if allowance and not any(same_weekday) and on(range(WEEK + 1, 2 * WEEK))[1] > 0:
            return 0.0  # this day of the week is an exception
        return allowance

    def least_allowance(self, slot: int) -> float:
        """What is left of the allowance if today's slowdown begins late or ends early."""
        return min(self.allowance(slot + step) for step in (-EDGE_SLOTS, 0, EDGE_SLOTS))

    def _near(self, slot: int, margin: int) -> float:
        return max(map(self.slots.get, range(slot - margin, slot + margin + 1), repeat(0.0)))
