"""One HTTP request and its reply on an open connection. Every token passes through here."""

import asyncio
import contextlib
import socket
import ssl
from time import monotonic
from typing import Protocol

import httptools

from benchd.core.record import Outcome
from benchd.transport.failure import Failure
from benchd.transport.poller import poller_of
from benchd.transport.timing import STAMP_ROOM, TIMESPEC, Timing
from benchd.transport.tls import TlsSession, tls_failure
from benchd.transport.tuning import DEFAULT_TRANSPORT, TransportTuning

READ_BYTES = 16384
MAX_HEAD_BYTES, MAX_HEADERS = 256 << 10, 1000  # trailers count too
# How long a reply that has said its last word may take to end at the HTTP level too.
LINGER = 0.1


class Receiver(Protocol):
    """Takes a reply as it comes. It ends the exchange early by raising a Failure."""

    done: bool

    def seconds_left(self) -> float | None:
        """A guess at how long it goes on. None before the first output, which is read at once."""

    def head(self, status: int, headers: dict[bytes, bytes]) -> None: ...

    def feed(self, at: float, data: bytes) -> None: ...


class Exchange:
    def __init__(
        self,
        sock: socket.socket,
        tls: TlsSession | None,
        receiver: Receiver,
        timing: Timing,
        tuning: TransportTuning = DEFAULT_TRANSPORT,
    ) -> None:
        self._sock, self._tls, self._receiver, self._timing = sock, tls, receiver, timing
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._in_body = False
        self._tuning = tuning
        self._room = tuning.max_reply_bytes
        self._head_room, self._headers_left = MAX_HEAD_BYTES, MAX_HEADERS
        self._at = 0.0
        self._linger: asyncio.TimerHandle | None = None
        self._poller = poller_of(self._loop)
        self._batched = False
        self.reusable = False

    async def run(self, request: bytes) -> None:
        unsent = memoryview(self._tls.encrypt(request) if self._tls else request)
        fd, timing = self._sock.fileno(), self._timing
        self._loop.add_reader(fd, self._read_until_streaming)
        self._poller.request_opened()
        try:
            timing.kernel = True
            timing.sent = self._at = monotonic()
            unsent = self._send(unsent)
            timing.handed = monotonic()
            if unsent:
                self._loop.add_writer(fd, self._send_rest, unsent)
            await self._ended
        finally:
            self._poller.request_closed()
            (self._poller.remove if self._batched else self._loop.remove_reader)(fd)
            if unsent and self._loop.remove_writer(fd):
                self.reusable = False
            if self._linger:
                self._linger.cancel()
            del self._parser  # it refers back to this object

    def _send(self, data: memoryview) -> memoryview:
        try:
            return data[self._sock.send(data) :]
        except BlockingIOError:
            return data
        except OSError:
            return data[:0]  # the reader finds out why, and may find the server's reason first

    def _send_rest(self, data: memoryview) -> None:
        if rest := self._send(data):
            self._loop.add_writer(self._sock.fileno(), self._send_rest, rest)
        else:
            self._loop.remove_writer(self._sock.fileno())

    def _read_until_streaming(self) -> None:
        self.read()
        busy = self._poller.open_requests >= self._tuning.batch_from_requests
        if busy and self._timing.kernel and self.seconds_left() is not None:
            with contextlib.suppress(OSError):  # out of descriptors: carry on as before
                fd, defer_from = self._sock.fileno(), self._tuning.defer_from_streams
                self._timing.deferred = self._poller.add(fd, self, defer_from)
                self._loop.remove_reader(fd)
                self._batched = True

    def seconds_left(self) -> float | None:
        return None if self._ended.done() or self._linger else self._receiver.seconds_left()

    def read(self) -> bool:
        if self._ended.done():
            return False
        try:
            data, stamps, _, _ = self._sock.recvmsg(READ_BYTES, STAMP_ROOM)
            now = monotonic()
            if not data:
                self._closed(cleanly=True)
                return False
            timing = self._timing
            at = -1.0
            if stamps:
                seconds, nanoseconds = TIMESPEC.unpack(stamps[0][2])
                at = seconds - timing.wall_offset + nanoseconds * 1e-9
            # The kernel's stamp is wall-clock time: out of these bounds, that clock has moved.
            if not self._at <= at <= now:
                at, timing.kernel = now, False
            self._at = at
            if not self._linger:
                timing.received = at
            self._room -= len(data)
            self._head_room -= len(data)
            if self._room < 0 or self._head_room < 0:
                raise Failure(Outcome.BAD_STREAM, self._too_large())
            self._parser.feed_data(self._tls.decrypt(data) if self._tls else data)
            if self._receiver.done and not self._linger:
                self._linger = self._loop.call_later(LINGER, self._end)
            return len(data) == READ_BYTES
        except BlockingIOError:
            pass
        except Exception as error:
            self._broke(error)
        return False

    def on_message_begin(self) -> None:
        if self._in_body:
            raise Failure(Outcome.BAD_STREAM, "a second reply follows")
        self._headers = {}  # those of a 1xx say nothing of the reply

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers_left -= 1
        if self._headers_left < 0:
            message = f"the reply is over the limit of {MAX_HEADERS:,} headers"
            raise Failure(Outcome.BAD_STREAM, message)
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self._in_body = True
            self._receiver.head(status, self._headers)

    def on_body(self, data: bytes) -> None:
        self._head_room = MAX_HEAD_BYTES
        if self._in_body:
            self._receiver.feed(self._at, data)

    def on_message_complete(self) -> None:
        if self._in_body:
            self.reusable = self._parser.should_keep_alive()
            self._end()

    def _too_large(self) -> str:
        if self._room < 0:
            return f"the reply is over the limit of {self._tuning.max_reply_bytes >> 20} MiB"
        return f"the reply's headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB"

    def _closed(self, cleanly: bool) -> None:
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._receiver.done or (cleanly and self._in_body and not framed):
            self._end()
        elif self._in_body or self._headers:
            self._end(Failure(Outcome.BAD_STREAM, "the connection was lost during the reply"))
        else:
            hint = "a client certificate" if self._tls else "https:// or grpc://"
            message = f"the connection closed with no reply; check whether the port needs {hint}"
            self._end(Failure(Outcome.UNREACHABLE, message))

    def _broke(self, error: BaseException) -> None:
        self.reusable = False
        if isinstance(error, httptools.HttpParserCallbackError):
            self._end(error.__context__)
        elif isinstance(error, ssl.SSLError) and not self._in_body:
            self._end(tls_failure(error))
        elif isinstance(error, OSError):
            self._closed(cleanly=False)
        elif isinstance(error, httptools.HttpParserError | httptools.HttpParserUpgrade):
            is_http = self._parser.get_status_code()
            hint = "" if is_http else "; check whether the port needs https:// or grpc://"
            self._end(Failure(Outcome.BAD_STREAM, f"the reply is not valid HTTP/1.1{hint}"))
        else:
            self._end(error)

    def _end(self, error: BaseException | None = None) -> None:
        if self._ended.done():
            return
        if error and not self._receiver.done:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
