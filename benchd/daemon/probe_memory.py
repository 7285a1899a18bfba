"""What a probe's state needs to remember for hours, and so across restarts of benchd. No I/O."""

from msgspec import Struct, field

from benchd.core.events import AlarmSettings
from benchd.daemon.probe_state import ProbeState
from benchd.daemon.slow_burn import SlowBurn

OVERDUE_LEARNING_PERIODS = 6
# A request of a sparse probe is a block of its own. It counts as this many blocks' time, and no
# more, so such a probe is overdue after three times the requests that it needs.
MOST_BLOCKS_PER_REQUEST = 2


class ProbeMemory(Struct):
    """Times are Unix times."""

    state: ProbeState = "starting"
    since: float | None = None
    learning_seconds: float = 0.0  # for which it has had replies, but no baseline
    learned_until: float = 0.0  # the time up to which those are counted
    slow_burn: SlowBurn = field(default_factory=SlowBurn)

    def note_learning(
        self, is_learning: bool, seconds_since_success: float, now: float, settings: AlarmSettings
    ) -> bool:
        """Returns whether the baseline is long overdue. Outages and pauses do not count."""
        if not is_learning:
            self.learning_seconds = 0.0
            return False
        last_success = now - seconds_since_success
        if (elapsed := last_success - self.learned_until) > 0:
            self.learning_seconds += min(elapsed, MOST_BLOCKS_PER_REQUEST * settings.block)
        self.learned_until = max(last_success, 0.0)
        learning_period = settings.learning_blocks * settings.block
        return self.learning_seconds > OVERDUE_LEARNING_PERIODS * learning_period

    def note_state(self, state: ProbeState, began: float) -> float:
        """Returns when the probe entered this state. `began` is that time, if the state is new."""
        if state != self.state or self.since is None:
            self.state, self.since = state, began
        return self.since


ProbeMemories = dict[str, dict[str, ProbeMemory]]  # by target and probe
