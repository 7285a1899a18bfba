"""Decides when a target begins to use a secret whose file has changed.

The new secret may be meant for a new server, whose URL is about to follow, or the server may not
know it yet. So it waits, and the target keeps the secret that works, until the server refuses
that one or `keep_secret_for` seconds have passed. A target with a new URL starts with the new one.

A server may also change its secret before benchd has noticed the new file. So a refusal first
makes the daemon catch up with its files. Whoever was refused then tries again, if the target's
secrets are no longer those that it sent.

While an edited configuration is rejected, nobody knows which server a waiting secret is for, and
it goes on waiting.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from benchd.config.target import TargetConfig
from benchd.core.clock import Clock
from benchd.daemon.access import Access, SecretValues, read_access
from benchd.load.target import Target
from benchd.transport.endpoint import Endpoint

log = logging.getLogger(__name__)


class SecretState(NamedTuple):
    """The secrets that a target sends, and those that it will send from the time `until`."""

    in_use: SecretValues
    latest: SecretValues
    until: float = 0.0


class Offer(NamedTuple):
    """The access with a target's latest secrets, and with those that it may keep for a while."""

    latest: Access
    kept: Access
    before: SecretState | None


def read_offer(config: TargetConfig, known: SecretValues, before: SecretState | None) -> Offer:
    """Reads files, so call it in a thread. `known` stands in for them. Raises UserError."""
    latest = read_access(config, known)
    kept = read_access(config, {**latest.secrets, **before.in_use}) if before else latest
    return Offer(
        latest, kept._replace(endpoint=kept.endpoint.hiding_secrets_of(latest.endpoint)), before
    )


class _Rotation(NamedTuple):
    target: Target
    in_use: Access
    latest: Access
    until: float
    previous: Access | None = None

    @property
    def is_waiting(self) -> bool:
        return self.in_use.secrets != self.latest.secrets


class SecretRotation:
    """Holds the secrets of the running targets.

    `use` gives a target its access. `catch_up` applies any change to the daemon's files, and
    returns whether it could do so in time.
    """

    def __init__(
        self,
        use: Callable[[Target, Access], None],
        catch_up: Callable[[], Awaitable[bool]],
        clock: Clock,
        keep_secret_for: float,
    ) -> None:
        self._use, self._catch_up = use, catch_up
        self._clock, self._keep_secret_for = clock, keep_secret_for
        self._rotations: dict[str, _Rotation] = {}
        self._waiting: set[str] = set()  # the targets that have a new secret to come
        self._is_suspended = False

    def state_of(self, config: TargetConfig) -> SecretState | None:
        """The secrets of the running target with this name, unless it is another server."""
        rotation = self._rotations.get(config.name)
        if rotation is None or rotation.target.config.url != config.url:
            return None
        return SecretState(rotation.in_use.secrets, rotation.latest.secrets, rotation.until)

    def without_copies(self, name: str, offer: Offer) -> Offer:
        """The same offer, made of the running target's own access if nothing has changed."""
        rotation = self._rotations.get(name)
        if rotation and offer.latest == offer.kept == rotation.in_use:
            return Offer(rotation.in_use, rotation.in_use, offer.before)
        return offer

    def offer(self, target: Target, offer: Offer) -> None:
        """Takes a target that is starting, or whose files were read again."""
        name, (latest, in_use, before) = target.config.name, offer
        until = self._clock.monotonic() + self._keep_secret_for
        if before and before.latest == latest.secrets:
            until = before.until
        elif in_use.secrets != latest.secrets:
            log.info("%s keeps its previous secret for up to %g s", name, self._keep_secret_for)
        running, now = self._rotations.get(name), self.state_of(target.config)
        if before and now and now.in_use != before.in_use:  # it moved on while the files were read
            in_use = latest
        self._set(_Rotation(target, in_use, latest, until, running.previous if running else None))

    def remove(self, name: str) -> None:
        del self._rotations[name]
        self._waiting.discard(name)

    def set_suspended(self, is_suspended: bool) -> None:
        self._is_suspended = is_suspended

    def end_expired_waits(self) -> None:
        for rotation in [self._rotations[name] for name in self._waiting]:
            if rotation.until <= self._clock.monotonic():
                self._end_wait(rotation, "the previous one has been kept long enough")

    async def refused(self, target: Target) -> None:
        """The server has refused the secrets that the target is using."""
        name = target.config.name
        before = self._rotations.get(name)
        if before and before.in_use.secrets and await self._catch_up():
            rotation = self._rotations.get(name)
            if rotation and rotation.target is target:
                self._end_wait(rotation, "the server refused the previous one")

    async def renewed_page(self, page: Endpoint) -> Endpoint | None:
        """A metrics page that refused its secret, with the new secret if there is one."""
        renewed = None
        for name, rotation in list(self._rotations.items()):
            if page.address.authority != rotation.in_use.endpoint.address.authority:
                continue  # only the target's own port gets its secrets
            if _has_page(rotation.in_use, page):
                await self.refused(rotation.target)
            now = self._rotations.get(name)
            if now and now.previous and _has_page(now.previous, page):
                renewed = _page_at(now.in_use, page)
        return renewed if renewed and renewed.headers != page.headers else None

    def _end_wait(self, rotation: _Rotation, reason: str) -> None:
        if rotation.is_waiting and not self._is_suspended:
            log.info("%s now uses its new secret: %s", rotation.target.config.name, reason)
            self._set(rotation._replace(in_use=rotation.latest))

    def _set(self, rotation: _Rotation) -> None:
        target = rotation.target
        before = self._rotations.get(target.config.name)
        if before and before.target is target and before.in_use.secrets != rotation.in_use.secrets:
            rotation = rotation._replace(previous=before.in_use)
            target.note_new_secrets()
        self._rotations[target.config.name] = rotation
        self._waiting.discard(target.config.name)
        if rotation.is_waiting:
            self._waiting.add(target.config.name)
        self._use(target, rotation.in_use)


def _page_at(access: Access, page: Endpoint) -> Endpoint | None:
    pages = (each for each in access.scrape_endpoints if isinstance(each, Endpoint))
    return next((each for each in pages if each.address == page.address), None)


def _has_page(access: Access, page: Endpoint) -> bool:
    own = _page_at(access, page)
    return own is not None and own.headers == page.headers
