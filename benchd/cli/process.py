"""Runs a command's coroutine in a process that is set up for measuring, and handles signals."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

from benchd.core.process_setup import set_up_for_measuring

T = TypeVar("T")


def run(main: Callable[[asyncio.Event], Awaitable[T]], on_hangup: bool = False) -> T:
    """`main` gets an event that SIGINT and SIGTERM set, and a closed terminal if asked."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if on_hangup and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signals.append(signal.SIGHUP)
    set_up_for_measuring()

    async def with_signals() -> T:
        stop = asyncio.Event()
        for number in signals:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        return await main(stop)

    return asyncio.run(with_signals())
