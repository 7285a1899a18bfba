"""One HTTP request and its reply on an open connection. Every token passes through here.

The exchange reads the socket itself, with `recvmsg`, because asyncio's transports discard the
kernel's receive timestamps (see timing.py). Each read of up to READ_BYTES is decrypted, parsed as
HTTP, and passed to a `Receiver` with the time at which it arrived.

A kernel timestamp is used only if it lies between the previous arrival and now. If it is missing or
outside that range, the wall clock has probably been stepped: the time of the read is used instead,
and `Timing.kernel` becomes false for the rest of the request.

Every read until the first output is made at once. Under heavy load, the rest of a stream may be
batched (see poller.py) or deferred (see deferral.py).

Once the receiver has seen the API's final event, the server has LINGER seconds to end the HTTP
message too, which makes the connection reusable. That wait is not measured, and an error during it
does not fail the request.

A reply is limited to `TransportTuning.max_reply_bytes`, to MAX_HEADERS headers and trailers, and to
MAX_HEAD_BYTES in a row that are not body.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable, Mapping
from time import monotonic
from typing import NamedTuple, Protocol

import httptools

from benchd.core.record import Outcome
from benchd.transport.deferral import Deferral
from benchd.transport.deferred_stream import MOST_UNREAD_BYTES, DeferredStream
from benchd.transport.failure import Failure, NoReply
from benchd.transport.inflate import ENCODINGS, Inflater
from benchd.transport.poller import Poller
from benchd.transport.timing import STAMP_BUFFER_BYTES, TIMESPEC, Timing
from benchd.transport.tls import TlsSession, tls_failure
from benchd.transport.tuning import DEFAULT_TRANSPORT, TransportTuning

READ_BYTES = 2 * MOST_UNREAD_BYTES
BACKLOG_BYTES = 48 << 10  # a new connection's window closes at a little under 64 KiB
MAX_HEAD_BYTES, MAX_HEADERS = 256 << 10, 1000  # trailers count too
LINGER = 0.1  # seconds

HeadCheck = Callable[[int, Mapping[bytes, bytes]], None]  # takes a status, and may raise a Failure


class Channel(NamedTuple):
    """An open socket, its TLS session if it has one, and the poller that may be watching it."""

    sock: socket.socket
    tls: TlsSession | None
    poller: Poller

    def close(self) -> None:
        self.poller.forget(self.sock.fileno())
        self.sock.close()


class Receiver(Protocol):
    """Consumes a reply as it arrives. Raising a Failure ends the exchange early."""

    done: bool  # whether the API's final event has arrived

    def head(self, status: int, headers: dict[bytes, bytes]) -> None: ...

    def feed(self, at: float, data: bytes) -> None: ...


class MeasuredReceiver(Receiver, Protocol):
    """Consumes a model's reply."""

    output_times: list[float]
    deferral: Deferral | None  # None if every chunk must be read as it arrives
    bytes_after_output: int  # at most, with their framing
    max_bytes: int  # a batch of embeddings may be larger than the usual limit

    def tokens_left(self) -> int | None:
        """Of those that were asked for. None if that cannot be told."""


class Exchange:
    """Sends one request and reads its reply. The `on_*` members are httptools' callbacks."""

    __slots__ = (
        "_arrived_at",
        "_awaits_output",
        "_body",
        "_check_head",
        "_deferred",
        "_ended",
        "_head_limit",
        "_headers",
        "_headers_left",
        "_in_body",
        "_inflated_bytes",
        "_inflater",
        "_is_complete",
        "_is_over",
        "_linger",
        "_max_bytes",
        "_measured",
        "_parser",
        "_poller",
        "_receiver",
        "_tls",
        "_tuning",
        "_untimed_chunks",
        "bytes_read",
        "on_body",
        "reusable",
        "sock",
        "timing",
    )

    def __init__(
        self,
        channel: Channel,
        receiver: Receiver,
        timing: Timing,
        tuning: TransportTuning = DEFAULT_TRANSPORT,
        check_head: HeadCheck | None = None,
        measured: MeasuredReceiver | None = None,
    ) -> None:
        """`measured` is the receiver again, if the reply is a model's."""
        self.sock, self._tls, self._poller = channel
        self.timing, self._receiver, self._measured = timing, receiver, measured
        self._tuning, self._check_head = tuning, check_head
        self._ended: asyncio.Future[None] = self._poller.loop.create_future()
        # One read may hold a hundred chunks, which this collects without running any Python.
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._in_body = self._is_complete = self._is_over = self.reusable = False
        self._awaits_output = measured is not None
        self._inflater: Inflater | None = None
        self.bytes_read = self._inflated_bytes = self._untimed_chunks = 0
        self._max_bytes = tuning.max_reply_bytes
        if measured and measured.max_bytes > self._max_bytes:
            self._max_bytes = measured.max_bytes
        self._head_limit, self._headers_left = MAX_HEAD_BYTES, MAX_HEADERS
        self._arrived_at = 0.0
        self._linger: asyncio.TimerHandle | None = None
        self._deferred: DeferredStream | None = None

    async def run(self, request: bytes) -> None:
        """Leaves the socket watched. The caller must close the channel, or watch it anew."""
        data = self._tls.encrypt(request) if self._tls else request
        fd, timing, is_writing = self.sock.fileno(), self.timing, False
        self._poller.watch(fd, self.read)
        try:
            timing.kernel = True
            timing.sent = self._arrived_at = monotonic()
            sent = self._send(data)
            timing.send_returned = monotonic()
            if is_writing := sent < len(data):
                self._poller.loop.add_writer(fd, self._send_rest, memoryview(data)[sent:])
            await self._ended
        finally:
            if self._deferred:
                self.read()  # a cancelled request's tokens count too
                self._stop_deferring()
            if self._untimed_chunks:
                timing.ended_unread = self.chunks() == self._untimed_chunks
            self._is_over = True
            if is_writing and self._poller.loop.remove_writer(fd):
                self.reusable = False
            if self._linger:
                self._linger.cancel()
            del self._parser  # breaks a reference cycle, so memory is freed at once

    def _send(self, data: bytes | memoryview) -> int:
        """Returns how many bytes need not be sent again."""
        try:
            return self.sock.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            # Stop sending. The read reports the error, or the server's own error reply.
            return len(data)

    def _send_rest(self, data: memoryview) -> None:
        if rest := data[self._send(data) :]:
            self._poller.loop.add_writer(self.sock.fileno(), self._send_rest, rest)
        else:
            self._poller.loop.remove_writer(self.sock.fileno())

    def read(self) -> None:
        """Reads once from the socket."""
        if self._is_over:
            return
        try:
            data, stamps, _, _ = self.sock.recvmsg(READ_BYTES, STAMP_BUFFER_BYTES)
            now = monotonic()
            if not data:
                self._on_close(cleanly=True)
                return
            timing = self.timing
            at = -1.0
            if stamps:
                seconds, nanoseconds = TIMESPEC.unpack(stamps[0][2])
                at = seconds - timing.wall_offset + nanoseconds * 1e-9
            # The kernel's stamp is wall-clock time: out of these bounds, that clock has moved.
            if not self._arrived_at <= at <= now:
                at, timing.kernel = now, False
            self._arrived_at = at
            if not self._linger:
                timing.received = at
            if (size := len(data)) > BACKLOG_BYTES:
                timing.backlog_from = min(timing.backlog_from, at)
            self.bytes_read = total = self.bytes_read + size
            if total > self._max_bytes:
                raise self._too_large()
            self._parse(self._tls.decrypt(data) if self._tls else data)
            if self._is_complete:
                self._end()
            elif self._receiver.done:
                self._stop_deferring()
                self._linger = self._linger or self._poller.loop.call_later(LINGER, self._end)
            elif self._deferred:
                self._deferred.was_read()
            elif self._awaits_output:
                self._on_any_output()
        except BlockingIOError:
            if self._deferred:
                self._deferred.was_read()
        except Exception as error:
            self._on_error(error)

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            if not self._is_complete:
                raise
            self.reusable = False  # what follows a whole reply does not fail it
        finally:  # the body before a fault in the framing counts
            if body := self._body:
                whole = b"".join(body)
                body.clear()
                self._head_limit = self.bytes_read + MAX_HEAD_BYTES
                if self._inflater:
                    self._inflate(self._inflater, whole)
                elif self._in_body:
                    self._receiver.feed(self._arrived_at, whole)
        if self.bytes_read > self._head_limit:
            message = f"the reply's headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB"
            raise Failure(Outcome.BAD_STREAM, message)

    def _on_any_output(self) -> None:
        measured = self._measured
        if measured and measured.output_times:
            self._awaits_output = False
            if self.timing.kernel and measured.deferral:
                self._deferred = measured.deferral.take(self)
            if self._deferred:
                self._deferred.was_read()
            else:
                self.read_every_chunk()

    def chunks(self) -> int:
        return len(self._measured.output_times) if self._measured else 0

    def tokens_left(self) -> int | None:
        return self._measured.tokens_left() if self._measured else None

    def bytes_after_output(self) -> int:
        return self._measured.bytes_after_output if self._measured else 0

    @property
    def is_compressed(self) -> bool:
        return self._inflater is not None

    def read_every_chunk(self, untimed_chunks: int = 0) -> None:
        self._deferred, self._untimed_chunks = None, untimed_chunks
        if self.timing.kernel and not self._is_over:
            self._poller.watch_stream(self.sock.fileno(), self._tuning.batch_from_streams)

    def _stop_deferring(self) -> None:
        """For a stream that has ended."""
        if self._deferred:
            self._deferred.was_read(has_ended=True)

    def on_message_begin(self) -> None:
        if self._in_body:
            raise Failure(Outcome.BAD_STREAM, "the server sent two replies to one request")
        self._headers = {}  # discards the headers of an interim 1xx response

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
            if self._check_head:
                self._check_head(status, self._headers)
            self._receiver.head(status, self._headers)
            encoding = self._headers.get(b"content-encoding", b"").lower()
            if encoding in ENCODINGS:  # whether or not it was asked for
                self._inflater = Inflater(encoding)
            elif encoding in (b"br", b"zstd") and status == 200:
                message = f"the response is compressed with {encoding.decode()}; turn that off"
                raise Failure(Outcome.BAD_STREAM, message)

    def _inflate(self, inflater: Inflater, data: bytes) -> None:
        for piece in inflater.feed(data):
            self._inflated_bytes += len(piece)
            if self.bytes_read + self._inflated_bytes > self._max_bytes:
                raise self._too_large()
            self._receiver.feed(self._arrived_at, piece)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._is_complete, self.reusable = True, self._parser.should_keep_alive()

    def _too_large(self) -> Failure:
        message = f"the reply is over the limit of {self._max_bytes >> 20} MiB"
        return Failure(Outcome.BAD_STREAM, message)

    def _on_close(self, cleanly: bool) -> None:
        self.timing.was_closed = not self._receiver.done
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._receiver.done or (cleanly and self._in_body and not framed):
            self._end()
        elif self._in_body or self._headers:
            self._end(Failure(Outcome.BAD_STREAM, "the connection was lost during the reply"))
        else:
            hint = "a client certificate" if self._tls else "https:// or grpc://"
            message = f"the connection closed with no reply; check whether the port needs {hint}"
            self._end(NoReply(Outcome.UNREACHABLE, message))

    def _on_error(self, error: BaseException) -> None:
        self.reusable = False
        if isinstance(error, httptools.HttpParserCallbackError):
            self._end(error.__context__)
        elif isinstance(error, ssl.SSLError) and not self._in_body:
            self._end(tls_failure(error))
        elif isinstance(error, OSError):
            self._on_close(cleanly=False)
        elif isinstance(error, httptools.HttpParserError | httptools.HttpParserUpgrade):
            is_http = self._parser.get_status_code()
            hint = "" if is_http else "; check whether the port needs https:// or grpc://"
            self._end(Failure(Outcome.BAD_STREAM, f"the reply is not valid HTTP/1.1{hint}"))
        else:
            self._end(error)

    def _end(self, error: BaseException | None = None) -> None:
        self._is_over = True
        self._stop_deferring()
        if self._ended.done():
            return
        if error and not self._receiver.done:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
