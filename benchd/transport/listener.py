"""Serves an aiohttp application on a TCP port."""

import contextlib
import logging
import os
import ssl
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from benchd.config.url import Address
from benchd.core.errors import UserError


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[Address]:
    """Yields the address that is listened on, with the actual port if port 0 was requested.

    An empty host is every address of IPv4 and of IPv6, as far as the machine has them.
    """
    # Whoever can reach the port could otherwise fill the log with malformed requests.
    logging.getLogger("aiohttp.server").addFilter(_is_not_malformed_request)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2, handler_cancellation=True)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port, ssl_context=tls, backlog=4096).start()
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            reason = os.strerror(number) if number > 0 else "no such host"
            raise UserError(
                f"cannot listen on {host}:{port} ({reason.lower()}); choose another with --listen"
            ) from None
        bound_host, bound_port, *_ = min(runner.addresses, key=len)  # IPv4's, if there is one
        yield Address("https" if tls else "http", host or bound_host, bound_port)
    finally:
        await runner.cleanup()


def _is_not_malformed_request(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
