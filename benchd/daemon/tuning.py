"""The daemon's periods and timeouts. Users do not set them; tests pass shorter ones."""

from typing import NamedTuple

from benchd.config.probe import DEFAULT_INTERVAL
from benchd.load.target import DEFAULT_TARGET_TUNING, TargetTuning
from benchd.scrape.scraper import POLL_EVERY


class DaemonTuning(NamedTuple):
    """All times are seconds."""

    stagger: float = DEFAULT_INTERVAL  # the starts of targets and probes are spread over this
    scrape_every: float = POLL_EVERY
    target: TargetTuning = DEFAULT_TARGET_TUNING
