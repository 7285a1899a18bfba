"""Keeps every receiver informed. Each is sent to in a task of its own, so none delays another."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence

from benchd.core.clock import Clock
from benchd.core.events import AlarmCleared, Entry
from benchd.notify.findings import Subject
from benchd.notify.incidents import IncidentsByReceiver, TimersByReceiver
from benchd.notify.receiver import NotifyTuning, Receiver
from benchd.notify.webhook import Webhook


class Notifier:
    """`incidents` and `timers` are edited in place, and `save` stores them."""

    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        incidents: IncidentsByReceiver,
        timers: TimersByReceiver,
        save: Callable[[], Awaitable[None]],
        clock: Clock,
        tuning: NotifyTuning,
    ) -> None:
        self._tasks, self._incidents, self._save = tasks, incidents, save
        self._timers = timers
        self._clock, self._tuning = clock, tuning
        self._receivers: dict[str, Receiver] = {}
        self._sending: dict[Receiver, asyncio.Task[None]] = {}

    @property
    def receivers(self) -> list[Receiver]:
        return list(self._receivers.values())

    def use(self, webhooks: Sequence[Webhook]) -> None:
        """A receiver that is new will be told of the incidents that are going on."""
        known, self._receivers = self._receivers, {}
        for webhook in webhooks:
            incidents = self._incidents.setdefault(webhook.key, {})
            timers = self._timers.setdefault(webhook.key, {})
            receiver = known.pop(webhook.key, None) or Receiver(
                webhook, incidents, timers, self._tuning, self._clock.wall()
            )
            receiver.use(webhook)
            self._receivers[webhook.key] = receiver
        for removed in self._sending.keys() & known.values():
            self._sending[removed].cancel()
        for saved in (self._incidents, self._timers):
            for key in saved.keys() - self._receivers.keys():
                del saved[key]

    def add(self, entry: Entry) -> None:
        if isinstance(entry, AlarmCleared) and entry.ending == "accepted":
            for receiver in self._receivers.values():
                receiver.tracker.note_accepted((entry.target, entry.probe))

    async def update(self, subjects: Mapping[str, Subject], elapsed: float, base_url: str) -> None:
        """Takes the findings of one check, `elapsed` seconds after the last."""
        now = self._clock.monotonic()
        for receiver in self.receivers:
            await receiver.update(subjects, now, elapsed)
        self._sending = {each: task for each, task in self._sending.items() if not task.done()}
        for receiver in self.receivers:  # a reload may have changed them meanwhile
            if receiver not in self._sending and receiver.is_due(now):
                self._sending[receiver] = self._tasks.create_task(self._send(receiver, base_url))

    async def close(self, patience: float) -> None:
        """Waits for the messages that are under way, which would otherwise be sent again."""
        if tasks := list(self._sending.values()):
            await asyncio.wait(tasks, timeout=patience)
        for task in tasks:
            task.cancel()

    async def _send(self, receiver: Receiver, base_url: str) -> None:
        last_error = None
        for batch, keys in receiver.batches().items():
            if error := await receiver.deliver(batch, keys, base_url):
                last_error = error
            else:
                await asyncio.shield(self._save())  # now, so that not even a crash repeats it
        receiver.end_round(last_error, self._clock.monotonic())
