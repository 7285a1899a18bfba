"""The daemon's periods and timeouts. Users do not set them; tests pass shorter ones."""

from typing import NamedTuple

from benchd.config.probe import DEFAULT_INTERVAL
from benchd.daemon.request_history import RECOVERY_SECONDS
from benchd.daemon.usual_wait import OVERDUE_SECONDS
from benchd.export.jsonl import FLUSH_EVERY
from benchd.load.target import DEFAULT_TARGET_TUNING, TargetTuning
from benchd.notify.receiver import NotifyTuning
from benchd.scrape.scraper import POLL_EVERY
from benchd.transport.credentials import KEEP_SECRET_FOR


class DaemonTuning(NamedTuple):
    """How often the daemon does its periodic work, and how long it waits. All are seconds."""

    stagger: float = DEFAULT_INTERVAL  # the starts of targets and probes are spread over this
    scrape_every: float = POLL_EVERY
    apply_pauses_every: float = 1.0  # pauses expire, and active hours begin and end
    check_files_every: float = 2.0  # the configuration file, and the files that it names
    retry_reload_after: float = 30.0  # a rejected configuration may name a file that comes later
    keep_secret_for: float = KEEP_SECRET_FOR
    catch_up_timeout: float = 10.0  # how long a refused request waits for changed files to be read
    prepare_timeout: float = 300.0  # a tokenizer may have to be downloaded
    recover_after: float = RECOVERY_SECONDS  # of good requests, for a `failing` probe
    stalled_after: float = OVERDUE_SECONDS  # the least wait for a reply that is a stall
    check_states_every: float = 5.0
    flush_records_every: float = FLUSH_EVERY
    save_every: float = 60.0
    save_timeout: float = 20.0
    history_step: int = 60  # of the history's shortest intervals; it must divide a minute
    history_catch_up: float = 0.05  # how long a view waits for the newest rows to be written
    drain_timeout: float = 3.0  # at exit, for the open requests
    final_save_timeout: float = 1.5  # at exit
    notify: NotifyTuning = NotifyTuning()
    target: TargetTuning = DEFAULT_TARGET_TUNING
