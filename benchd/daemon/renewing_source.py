"""A metrics page that is read again with the new secret when it refuses the old one."""

from collections.abc import Awaitable, Callable

from benchd.scrape.sources import PollResult, Source, open_source
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure
from benchd.transport.refusal import refuses_secret


class RenewingSource:
    """`renew` gives the page with a newer secret, if there is one."""

    def __init__(
        self, page: Endpoint, renew: Callable[[Endpoint], Awaitable[Endpoint | None]]
    ) -> None:
        self._page, self._renew = page, renew
        self._source: Source = open_source(page)
        self._has_worked = False

    @property
    def name(self) -> str:
        return self._source.name

    def printable(self, text: str) -> str:
        return self._source.printable(text)

    async def poll(self) -> PollResult:
        try:
            polled = await self._source.poll()
        except Failure as failure:
            # A gateway may forbid the page to everyone, which says nothing about the secret.
            was_revoked = self._has_worked and refuses_secret(failure)
            if not (was_revoked and (page := await self._renew(self._page))):
                raise
            self._page, self._source = page, open_source(page)
            polled = await self._source.poll()
        self._has_worked = True
        return polled
