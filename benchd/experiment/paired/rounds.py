"""Sends the pairs of a live comparison: one round to each server, never at the same time."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from benchd.core.record import Outcome
from benchd.core.tasks import Pacer, in_thread
from benchd.experiment.paired.round_plan import RoundPlan
from benchd.experiment.paired.side import Side
from benchd.load.client import NO_EXPECTATION, Call, Client, Response
from benchd.load.runner import USERS_STARTED_AT_ONCE
from benchd.load.short_output import ShortOutputCheck
from benchd.load.supply import MOST_BYTES
from benchd.results.paired.pairs import Both, Round
from benchd.results.summary import seconds_open
from benchd.workload.matched import MatchedItems
from benchd.workload.source import RequestSource

T = TypeVar("T")

# Seconds between the two servers' turns. A server's threads spin for a moment after a request.
PAUSE = 0.02
OVERDUE_SECONDS, OVERDUE_TURNS = 3.0, 5
_ABANDONED = (Outcome.TIMEOUT, Outcome.CANCELLED)


async def in_random_order(
    sides: Both[Side], rng: random.Random, work: Callable[[int], Awaitable[T]]
) -> Both[T]:
    """Does the work for each side's number. A fair coin is what makes the statistics valid."""
    results = {}
    for number in rng.sample(range(len(sides)), len(sides)):
        await asyncio.sleep(PAUSE)
        results[number] = await work(number)
    return Both(results[0], results[1])


class _Calls(NamedTuple):
    """One server's calls for a round."""

    timed: list[Call]
    # An expected answer needs its prompt unchanged, which may be cached. So it is not timed.
    checks: dict[int, Call]


class PairSender:
    """Builds and sends pairs of rounds."""

    def __init__(self, sides: Both[Side], source: RequestSource, rng: random.Random) -> None:
        self._sides, self._source, self._rng = sides, source, rng
        self._clients = [side.client() for side in sides]
        self._length_checks = [ShortOutputCheck(side.probe) for side in sides]
        self._clock = sides.old.target.clock
        self._turn: tuple[int, float] | None = None  # the side that is working, and since when
        self._longest_turn = 0.0
        self._items = MatchedItems(source, sides.old.calibration.fit)

    async def send(self, plan: RoundPlan) -> Both[Round]:
        is_quick = len(plan.rows) == 1 and not self._source.is_costly
        calls = self._build(plan) if is_quick else await in_thread(lambda: self._build(plan))
        rounds = await in_random_order(
            self._sides, self._rng, lambda number: self._timed(number, calls[number].timed, plan)
        )
        return Both(
            *[await self._checked(n, rounds[n], calls[n].checks, plan) for n in range(len(rounds))]
        )

    def unanswered(self) -> tuple[str, float] | None:
        """The name of a server whose round is far overdue, and for how long it has had it."""
        if self._turn is None:
            return None
        number, began = self._turn
        waited = self._clock.monotonic() - began
        is_overdue = waited > max(OVERDUE_SECONDS, OVERDUE_TURNS * self._longest_turn)
        return (self._sides[number].name, waited) if is_overdue else None

    def _build(self, plan: RoundPlan) -> Both[_Calls]:
        built, size, pacer = Both(_Calls([], {}), _Calls([], {})), 0, Pacer()
        cancel = self._source.probe.cancel
        for place, row in enumerate(plan.rows):
            if size > MOST_BYTES and place >= (plan.users or 1):
                break
            item = self._items.build(row)
            cancels = cancel if cancel and self._rng.random() < cancel.share else None
            expect = NO_EXPECTATION if item.expect.of_content else item.expect
            for side, client, request, calls in zip(
                self._sides, self._clients, item.timed, built, strict=True
            ):
                call = side.call(request)
                body = client.dialect.encode(call.request)
                size += len(body)
                calls.timed.append(call._replace(body=body, expect=expect, cancel=cancels))
                if item.expect.of_content:
                    calls.checks[place] = side.call(item.unchanged)._replace(expect=item.expect)
            pacer.pause_if_due()
        return built

    async def _timed(self, number: int, calls: Sequence[Call], plan: RoundPlan) -> Round:
        side, check = self._sides[number], self._length_checks[number]
        self._turn = number, self._clock.monotonic()
        responses = await _send_round(self._clients[number], calls, plan)
        if any(response.record.outcome in _ABANDONED for response in responses):
            await side.drain()
        self._turn = None
        started = min(response.started for response in responses)
        seconds = max(each.started + seconds_open(each.record) for each in responses) - started
        if not any(response.record.outcome.failed for response in responses):
            self._longest_turn = max(self._longest_turn, seconds)
        records = [
            check.checked(side.server, call.request, response).record
            for call, response in zip(calls, responses, strict=False)
        ]
        return Round(records, seconds)

    async def _checked(
        self, number: int, timed: Round, checks: dict[int, Call], plan: RoundPlan
    ) -> Round:
        """The round, in which an item whose answer was wrong has failed."""
        records = list(timed.records)
        responses = await _send_round(self._clients[number], list(checks.values()), plan)
        for place, response in zip(checks, responses, strict=True):
            if response.failure and not records[place].outcome.failed:
                outcome, error = response.record.outcome, response.record.error
                records[place] = replace(records[place], outcome=outcome, error=error)
        return timed._replace(records=records)


async def _send_round(client: Client, calls: Sequence[Call], plan: RoundPlan) -> list[Response]:
    """The responses in the order of the calls."""
    loop = asyncio.get_running_loop()
    start, free_users = loop.time(), asyncio.Semaphore(plan.users or len(calls))

    async def send(call: Call) -> Response:
        try:
            return await client.send(call)
        finally:
            free_users.release()

    tasks = []
    async with asyncio.TaskGroup() as group:
        for number, (call, offset) in enumerate(zip(calls, plan.offsets, strict=False), 1):
            if (wait := start + offset - loop.time()) > 0 or number % USERS_STARTED_AT_ONCE == 0:
                await asyncio.sleep(wait)
            await free_users.acquire()
            planned = None if plan.users else start + offset
            tasks.append(group.create_task(send(call._replace(planned=planned))))
    return [task.result() for task in tasks]
