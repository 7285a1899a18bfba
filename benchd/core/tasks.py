"""Blocking calls that may never return, kept off the event loop."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from benchd.core.errors import UserError
from benchd.core.time_slices import LEAST_SHARE

T = TypeVar("T")


class _Worker(threading.Thread):
    """The thread of `in_thread`, and the event loop that started it."""

    def __init__(self, run: Callable[[], None], loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(target=run, name="benchd worker", daemon=True)
        self.loop = loop


class Pacer:
    """Lets the event loop run promptly beside a thread whose work the load is waiting for.

    Each system call of the loop gives up the interpreter lock, and a busy thread keeps that for
    5 ms. A short sleep hands it back sooner. Outside `in_thread`, it does nothing.
    """

    WORK_SECONDS = 0.0003

    def __init__(self) -> None:
        self._due = time.monotonic() + self.WORK_SECONDS

    def pause_if_due(self) -> None:
        if time.monotonic() > self._due:
            if isinstance(threading.current_thread(), _Worker):
                time.sleep(1e-6)
            self._due = time.monotonic() + self.WORK_SECONDS


class TurnPacer:
    """Gives a thread's work one short slice in each turn of the event loop, as `in_slices` does.

    Threads that only rest between slices take a fixed share of the core. If the loop needs more
    than what is left, each of its turns is longer than the last. Make it in the thread that does
    the work. Outside `in_thread`, it does nothing.
    """

    SLICE_SECONDS = 0.0005  # of CPU time, of which handing over takes a tenth
    LONGEST_WAIT = 0.1  # seconds, since the loop may have stopped

    def __init__(self) -> None:
        thread = threading.current_thread()
        self._loop = thread.loop if isinstance(thread, _Worker) else None
        self._due = time.thread_time() + self.SLICE_SECONDS

    def pause_if_due(self) -> None:
        if self._loop and time.thread_time() > self._due:
            turned, paused_at = threading.Event(), time.process_time()
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(turned.set)
                turned.wait(self.LONGEST_WAIT)
            turn = time.process_time() - paused_at
            self._due = time.thread_time() + max(self.SLICE_SECONDS, LEAST_SHARE * turn)


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `call` in a new daemon thread, so a hang delays neither other calls nor the exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    _Worker(run, asyncio.get_running_loop()).start()
    future = asyncio.wrap_future(result)
    # Whoever waited may have given up: do not log the error as never retrieved.
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def locked(items: Iterator[T], lock: threading.Lock) -> Iterator[T]:
    """The same items, for several threads to share. Unlike a generator, it may be entered twice."""

    def next_item() -> T:
        with lock:
            return next(items)

    return iter(next_item, object())


async def read_in_thread(call: Callable[[], T], timeout: float = 60.0) -> T:
    """Runs a call that reads a user's files or input. Every failure is raised as a UserError."""
    try:
        async with asyncio.timeout(timeout):
            return await in_thread(call)
    except UserError:
        raise
    except TimeoutError:
        raise UserError(
            f"reading the files took over {timeout:g} s; check that their file system responds"
        ) from None
    except Exception as error:  # its text is left out, since it may quote a secret
        raise UserError(
            f"benchd hit an unexpected {type(error).__name__} while loading the configuration "
            "or its targets"
        ) from None


async def run_until(stop: asyncio.Event, work: Awaitable[object]) -> bool:
    """Runs `work`, and cancels it if `stop` is set first. Returns whether it finished."""
    working, stopping = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        working.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()
    return not working.cancelled()
