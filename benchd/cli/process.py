"""Sets the process up for measuring. The commands do this; the Python API does not."""

import asyncio
import contextlib
import gc
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


def run(main: Callable[[asyncio.Event], Awaitable[T]], on_hangup: bool = False) -> T:
    """`main` gets an event that SIGINT and SIGTERM set, and a closed terminal if asked."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if on_hangup and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signals.append(signal.SIGHUP)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 is a hidden connection limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 20), most_files))
    sys.setswitchinterval(0.0002)  # an exporter's thread may hold up the loop no longer
    gc.freeze()  # so that no collection walks through every module

    async def with_signals() -> T:
        stop = asyncio.Event()
        for number in signals:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        return await main(stop)

    return asyncio.run(with_signals())
