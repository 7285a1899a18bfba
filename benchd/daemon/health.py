"""Decides when a probe's state has changed enough to be worth a log line. Pure."""

from benchd.record import Outcome, Record

IN_A_ROW = 3
# A probe that has just recovered and fails again is flapping: say so once a minute at most.
QUIET_SECONDS = 60.0


class Health:
    def __init__(self) -> None:
        self.up: bool | None = None
        self._against = 0
        self._failed_at: float | None = None

    def changed_by(self, record: Record, now: float) -> bool:
        if record.outcome is Outcome.CANCELLED:
            return False
        ok = record.outcome is Outcome.OK
        self._against = 0 if ok == self.up else self._against + 1
        if self.up is not None and self._against < IN_A_ROW:
            return False
        if not ok:
            if self._failed_at is not None and now - self._failed_at < QUIET_SECONDS:
                return False
            self._failed_at = now
        self.up, self._against = ok, 0
        return True
