"""Finds which of a server's possible metrics pages is the real one. No I/O.

The pages are tried in turn, and the first that has known metrics is kept until it answers 404.
Many servers have no series before their first request, so a search that finds nothing is repeated
after FIRST_WAIT seconds. Many have none at all, so the wait doubles up to LONGEST_WAIT.
"""

from collections.abc import Sequence

from benchd.transport.endpoint import Endpoint

FIRST_WAIT, LONGEST_WAIT = 2.0, 60.0


class PageSearch:
    """The search for one target's metrics page."""

    def __init__(self) -> None:
        self.found = False  # whether a page has ever had known metrics
        self._index = 0
        self._problems: list[str] = []  # of the pages that this pass has tried
        self._wait, self._retry_at = FIRST_WAIT, 0.0
        self._began_at: float | None = None

    @property
    def amid_pass(self) -> bool:
        """Whether a page has failed, and the next has not been tried yet."""
        return bool(self._problems)

    def page(self, pages: Sequence[Endpoint], now: float) -> Endpoint | None:
        """The page to read now, if any."""
        return pages[self._index % len(pages)] if pages and now >= self._retry_at else None

    def stop_waiting(self) -> None:
        self._retry_at = 0.0

    def note_success(self) -> None:
        self.found, self._problems = True, []

    def note_page_gone(self) -> None:
        """The page that was found answers 404: another kind of server may have the address."""
        self._index += 1

    def note_failure(self, problem: str, page_count: int, now: float) -> str | None:
        """If that ends a pass, returns the problem of the first page, which is the likeliest."""
        if self._began_at is None:
            self._began_at = now
        self._problems.append(problem)
        self._index = len(self._problems)
        if self._index < page_count:
            return None
        first, self._problems, self._index = self._problems[0], [], 0
        self._retry_at, self._wait = now + self._wait, min(2 * self._wait, LONGEST_WAIT)
        return first

    def seconds_searched(self, now: float) -> float:
        return 0.0 if self._began_at is None else now - self._began_at
