"""Decides when one receiver is sent its news, sends that, and tries again until it arrives.

News is gathered until none has come for `gather_for` seconds and no more is about to, so that an
outage of many targets is one message. The first of it waits `longest_gather` seconds at most.
"""

import logging
import secrets
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from benchd.core.text import plural
from benchd.core.time_slices import collect
from benchd.notify.findings import Subject
from benchd.notify.incidents import LEAST_CALM, Incident, IncidentTracker, Timers
from benchd.notify.message import Message, report_of
from benchd.notify.webhook import TIMEOUT, DeliveryError, Webhook

log = logging.getLogger(__name__)


class NotifyTuning(NamedTuple):
    """The periods and timeouts of notifications, in seconds."""

    gather_for: float = 15.0
    longest_gather: float = 60.0
    least_calm: float = LEAST_CALM
    timeout: float = TIMEOUT
    first_retry: float = 5.0
    longest_retry: float = 300.0


class Receiver:
    """One webhook, and what it has been told. `now` is a monotonic time."""

    def __init__(
        self,
        webhook: Webhook,
        incidents: dict[str, Incident],
        timers: dict[str, Timers],
        tuning: NotifyTuning,
        added_at: float,
    ) -> None:
        self.tracker = IncidentTracker(incidents, timers, tuning.least_calm)
        self.sent = self.failures = 0
        self.added_at = added_at  # the Unix time at which those counts began
        self.problem: str | None = None  # why the last message did not arrive
        self._tuning = tuning
        self._first_news_at: float | None = None
        self._last_news_at = self._retry_at = self._retry_wait = 0.0
        self.use(webhook)

    def use(self, webhook: Webhook) -> None:
        """A reload may have mended the URL, so a message that is waiting is tried at once."""
        self.webhook, self._retry_at = webhook, 0.0
        self.tracker.configure(webhook.config.min_severity, webhook.config.after)

    async def update(self, subjects: Mapping[str, Subject], now: float, elapsed: float) -> None:
        if any(await collect(self.tracker.update(subjects, elapsed))):
            self._last_news_at = now
        if not any(each.news for each in self.tracker.incidents.values()):
            self._first_news_at = self.problem = None
        elif self._first_news_at is None:
            self._first_news_at = now

    def is_due(self, now: float) -> bool:
        if self._first_news_at is None or now < self._retry_at:
            return False
        seconds_left = self._first_news_at + self._tuning.longest_gather - now
        is_quiet = now - self._last_news_at >= self._tuning.gather_for
        return seconds_left <= 0 or (
            is_quiet and not self.tracker.expects_news_within(seconds_left)
        )

    def batches(self) -> dict[str, list[str]]:
        """The subjects of each message that is to be sent, by the message's batch.

        Incidents that were announced together stay together, since a paging service has made one
        incident of them. A chat has no such memory, so all of its news fits in one message.
        """
        new_batch, is_chat = secrets.token_hex(8), self.webhook.format == "slack"
        batches, incidents = defaultdict(list), self.tracker.incidents
        for key, incident in incidents.items():
            if incident.news or not incident.ending:
                batches[new_batch if is_chat else incident.batch or new_batch].append(key)
        return {
            batch: keys for batch, keys in batches.items() if any(incidents[k].news for k in keys)
        }

    async def deliver(self, batch: str, keys: list[str], base_url: str) -> DeliveryError | None:
        """Sends one message. News that comes meanwhile is left for the next."""
        incidents = {
            key: self.tracker.incidents[key] for key in keys if key in self.tracker.incidents
        }
        told = [(each, each.news, each.worst) for each in incidents.values() if each.news]
        if not told:
            return None
        reports = await collect(report_of(*each, base_url) for each in incidents.items())
        for incident, _, _ in told:  # a message that timed out may have arrived all the same
            incident.batch = incident.batch or batch
        try:
            await self.webhook.send(Message(batch, reports, base_url), self._tuning.timeout)
        except DeliveryError as error:
            self.failures += 1
            if self.problem is None:
                log.warning(
                    "cannot notify receiver %s, and will retry: %s", self.webhook.name, error
                )
            self.problem = str(error)
            return error
        for incident, news, worst in told:
            if incident.news == news:
                incident.news = None if incident.worst == worst else "worse"
        self.sent += 1
        log.info("told receiver %s about %s", self.webhook.name, plural(len(told), "incident"))
        return None

    def end_round(self, error: DeliveryError | None, now: float) -> None:
        """Even a refusal is retried, since its cause may be mended while the incident lasts."""
        tuning = self._tuning
        if error is None:
            self.problem, self._retry_wait, self._first_news_at = None, 0.0, None
            return
        self._retry_wait = min(max(2 * self._retry_wait, tuning.first_retry), tuning.longest_retry)
        self._retry_at = now + min(max(self._retry_wait, error.wait or 0), tuning.longest_retry)
