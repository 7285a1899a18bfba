"""The blocking Python API, which `benchd` exports: the coroutines of aio.py, each run to its end.

A call runs on an event loop of its own, in a thread of its own. So it works from any thread, also
from one that is running a loop, and asyncio installs no signal handler for it.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from benchd import aio
from benchd.core.errors import ResultError, UserError
from benchd.experiment.check import CheckResult
from benchd.results.comparison import Comparison
from benchd.results.schema import Results, Run

__all__ = [
    "CheckResult",
    "Comparison",
    "ResultError",
    "Results",
    "Run",
    "UserError",
    "bench",
    "check",
    "compare",
    "sweep",
]

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return _run_in_thread(function(*arguments, **keywords))

    return call


def _run_in_thread(work: Coroutine[Any, Any, T]) -> T:
    loop, ended = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(work)

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    threading.Thread(target=run, name="benchd", daemon=True).start()
    try:
        ended.wait()
    except BaseException:  # Ctrl-C or a test's timeout: the load must not go on behind it
        with contextlib.suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()


bench = _blocking(aio.bench)
sweep = _blocking(aio.sweep)
check = _blocking(aio.check)
compare = _blocking(aio.compare)
