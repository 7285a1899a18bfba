"""Decides when a probe's state has changed enough to be worth a log line. Pure."""

from benchd.record import Outcome, Record

IN_A_ROW = 3
# A probe that fails again, or in another way, may be flapping: say so once a minute at most.
QUIET_SECONDS = 60.0


class Health:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self._against = 0
        self._last_was_ok = False
        self._failed_at: float | None = None

    def changed_by(self, record: Record, now: float) -> bool:
        if record.outcome is Outcome.CANCELLED:
            return False
        ok = record.outcome is Outcome.OK
        run = self._against if ok == self._last_was_ok else 0
        self._against, self._last_was_ok = 0 if record.outcome is self.outcome else run + 1, ok
        if self.outcome is not None and self._against < IN_A_ROW:
            return False
        if record.outcome.failed:
            if self._failed_at is not None and now - self._failed_at < QUIET_SECONDS:
                return False
            self._failed_at = now
        self.outcome, self._against = record.outcome, 0
        return True
