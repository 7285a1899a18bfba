"""A thread's work takes turns with the event loop."""

import asyncio
import threading

import pytest

from benchd.core import tasks
from benchd.core.tasks import TurnPacer, in_thread


@pytest.fixture(autouse=True)
def one_step_for_each_slice(monkeypatch):
    monkeypatch.setattr(TurnPacer, "SLICE_SECONDS", -1)
    monkeypatch.setattr(TurnPacer, "LONGEST_WAIT", 600)
    monkeypatch.setattr(tasks, "LEAST_SHARE", 0)


async def test_a_thread_does_one_slice_in_each_turn_of_the_loop():
    turns, seen = 0, []

    def work():
        pacer = TurnPacer()
        for _ in range(50):
            pacer.pause_if_due()
            seen.append(turns)

    working = in_thread(work)
    while not working.done():
        turns += 1
        await asyncio.sleep(0)
    # The thread may wake before or after this task's part of a turn.
    assert len(seen) == 50 and all(a < b for a, b in zip(seen, seen[2:], strict=False))


def test_a_thread_finishes_its_work_after_the_loop_has_closed():
    closed, finished = threading.Event(), threading.Event()

    def work():
        pacer = TurnPacer()
        closed.wait()
        pacer.pause_if_due()
        finished.set()

    async def start():
        in_thread(work).cancel()

    asyncio.run(start())
    closed.set()
    assert finished.wait(60)
