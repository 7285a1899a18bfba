"""Sends the pairs of a live comparison: one round to each server, never at the same time."""

import asyncio
import functools
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from benchd.config.probe_sections import NO_EXPECTATION
from benchd.core.events import ConversationEnding
from benchd.core.record import Outcome, Record
from benchd.core.tasks import Pacer, in_thread
from benchd.experiment.paired.round_plan import RoundPlan
from benchd.experiment.paired.side import Side
from benchd.load.client import Call, Response
from benchd.load.runner import STARTED_AT_ONCE
from benchd.load.short_output import ShortOutputCheck
from benchd.load.supply import MOST_BYTES
from benchd.load.turns import Turns
from benchd.results.paired.pairs import Both, Round
from benchd.results.summary import seconds_open
from benchd.workload.conversation import LaterTurn
from benchd.workload.matched import MatchedItems
from benchd.workload.source import RequestSource

T = TypeVar("T")
W = TypeVar("W")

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


class _Work(NamedTuple):
    """One item of a round, for one server: a request, or the first of a conversation."""

    call: Call
    later_turns: tuple[LaterTurn, ...] = ()
    # An expected answer needs its prompt unchanged, which may be cached. So it is not timed.
    check: Call | None = None


class _Half(NamedTuple):
    """What one server made of a round."""

    items: list[list[Record]]  # each item's turns
    seconds: float
    full_contexts: int


class _Sent(NamedTuple):
    """What came of one item on one server."""

    responses: list[Response]
    ending: ConversationEnding | None = None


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

    async def send(self, plan: RoundPlan, most_requests: float = math.inf) -> Both[Round]:
        """At most that many requests are timed on each server."""
        if len(plan.rows) == 1 and not self._source.is_costly:
            work = self._build(plan, most_requests)
        else:
            work = await in_thread(lambda: self._build(plan, most_requests))
        halves = await in_random_order(
            self._sides, self._rng, lambda number: self._timed(number, work[number], plan)
        )
        for number, half in enumerate(halves):
            await self._check_answers(number, work[number], half, plan)
        return _as_twins(halves)

    def unanswered(self) -> tuple[str, float] | None:
        """The name of a server whose round is far overdue, and for how long it has had it."""
        if self._turn is None:
            return None
        number, began = self._turn
        waited = self._clock.monotonic() - began
        is_overdue = waited > max(OVERDUE_SECONDS, OVERDUE_TURNS * self._longest_turn)
        return (self._sides[number].name, waited) if is_overdue else None

    def _build(self, plan: RoundPlan, most_requests: float) -> Both[list[_Work]]:
        built, size, pacer = Both(list[_Work](), list[_Work]()), 0, Pacer()
        cancel = self._source.probe.cancel
        for place, row in enumerate(plan.rows):
            if most_requests < 1 or (size > MOST_BYTES and place >= (plan.users or 1)):
                break
            item = self._items.build(row)
            later_turns = item.later_turns[: int(min(most_requests - 1, len(item.later_turns)))]
            most_requests -= 1 + len(later_turns)
            cancels = cancel if cancel and self._rng.random() < cancel.share else None
            is_checked_apart = item.expect.needs_exact_prompt
            expect = NO_EXPECTATION if is_checked_apart else item.expect
            for side, client, request, work in zip(
                self._sides, self._clients, item.timed, built, strict=True
            ):
                call = side.call(request)
                body = client.dialect.encode(call.request)
                size += len(body)
                check = replace(side.call(item.unchanged), expect=item.expect)
                timed = replace(call, body=body, expect=expect, cancel=cancels)
                work.append(_Work(timed, later_turns, check if is_checked_apart else None))
            pacer.pause_if_due()
        return built

    async def _timed(self, number: int, work: Sequence[_Work], plan: RoundPlan) -> _Half:
        self._turn = number, self._clock.monotonic()
        items = await _send_round(functools.partial(self._send_item, number), work, plan)
        responses = [response for item in items for response in item.responses]
        if any(response.record.outcome in _ABANDONED for response in responses):
            await self._sides[number].drain()
        self._turn = None
        started = min(response.started for response in responses)
        seconds = max(each.started + seconds_open(each.record) for each in responses) - started
        if not any(response.record.outcome.failed for response in responses):
            self._longest_turn = max(self._longest_turn, seconds)
        records = [[response.record for response in item.responses] for item in items]
        return _Half(records, seconds, sum(item.ending == "context_full" for item in items))

    async def _send_item(self, number: int, work: _Work, planned: float | None) -> _Sent:
        """Each server continues a conversation from its own answers."""
        client, server, probe = (
            self._clients[number],
            self._sides[number].server,
            self._source.probe,
        )
        checked = functools.partial(self._length_checks[number].checked, server)
        if not probe.converses:
            response = await client.send(replace(work.call, planned=planned))
            return _Sent([checked(work.call.request, response)])
        turns, responses = Turns(work.call, work.later_turns, probe.session_header), []
        while not turns.ending:
            await asyncio.sleep(turns.pause)
            call = turns.call(planned, work.call.cancel)
            response = turns.excused(await client.send(call), server.context_tokens)
            responses.append(checked(call.request, response))
            turns.follow(responses[-1], server.context_tokens)
            planned = None
        return _Sent(responses, turns.ending)

    async def _check_answers(
        self, number: int, work: Sequence[_Work], half: _Half, plan: RoundPlan
    ) -> None:
        """Marks the first request of each item whose answer was wrong as failed."""
        checks = {place: each.check for place, each in enumerate(work) if each.check}
        responses = await _send_round(
            lambda call, _: self._clients[number].send(call), list(checks.values()), plan
        )
        for place, response in zip(checks, responses, strict=True):
            records = half.items[place]
            if response.failure and not records[0].outcome.failed:
                outcome, error = response.record.outcome, response.record.error
                records[0] = replace(records[0], outcome=outcome, error=error)


def _as_twins(halves: Both[_Half]) -> Both[Round]:
    """Keeps the turns that both servers were sent."""
    shared = [min(map(len, turns)) for turns in zip(*(h.items for h in halves), strict=True)]
    rounds = []
    for half in halves:
        kept = [r for turns, count in zip(half.items, shared, strict=True) for r in turns[:count]]
        unmatched = sum(map(len, half.items)) - len(kept)
        rounds.append(Round(kept, half.seconds, unmatched, half.full_contexts))
    return Both(*rounds)


async def _send_round(
    send: Callable[[W, float | None], Awaitable[T]], work: Sequence[W], plan: RoundPlan
) -> list[T]:
    """Calls `send` with each item and the time at which it was due. Keeps the items' order."""
    loop = asyncio.get_running_loop()
    start, free_users = loop.time(), asyncio.Semaphore(plan.users or len(work))

    async def as_a_user(item: W, planned: float | None) -> T:
        try:
            return await send(item, planned)
        finally:
            free_users.release()

    tasks = []
    async with asyncio.TaskGroup() as group:
        for number, (item, offset) in enumerate(zip(work, plan.offsets, strict=False), 1):
            if (wait := start + offset - loop.time()) > 0 or number % STARTED_AT_ONCE == 0:
                await asyncio.sleep(wait)
            await free_users.acquire()
            tasks.append(group.create_task(as_a_user(item, None if plan.users else start + offset)))
    return [task.result() for task in tasks]
