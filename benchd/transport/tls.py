"""TLS over a socket that the caller reads, so that the kernel's arrival times are kept."""

import asyncio
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

from benchd.core.record import Outcome
from benchd.transport.endpoint import TlsCredentials
from benchd.transport.failure import Failure

_RECORD_BYTES = 16384
# A handshake takes milliseconds of CPU time. On the event loop, it would delay reading replies.
_HANDSHAKES = ThreadPoolExecutor(max_workers=os.cpu_count())


class TlsSession:
    """The client side of one TLS connection, which encrypts and decrypts in memory."""

    def __init__(self, security: TlsCredentials) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = security.context.wrap_bio(
            self._incoming, self._outgoing, server_hostname=security.server_name
        )

    async def handshake(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            while not await loop.run_in_executor(_HANDSHAKES, self._try_handshake):
                await loop.sock_sendall(sock, self._outgoing.read())
                if data := await loop.sock_recv(sock, _RECORD_BYTES):
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            await loop.sock_sendall(sock, self._outgoing.read())
        except OSError as error:
            raise tls_failure(error) from error

    def _try_handshake(self) -> bool:
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending and (record := self._session.read(_RECORD_BYTES)):
                plain += record
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        return plain


def tls_failure(error: OSError) -> Failure:
    reason = (getattr(error, "reason", None) or error.strerror or "").lower().replace("_", " ")
    if isinstance(error, ssl.SSLCertVerificationError):
        message = (
            f"the server's certificate is not trusted ({error.verify_message.rstrip('.')}); "
            "renew the certificate, or set tls.ca_file or tls.server_name "
            "(--ca-file, --server-name)"
        )
    elif "alert" in reason and ("certificate" in reason or "unknown ca" in reason):
        message = (
            f"the server wants a client certificate that it trusts ({reason}); "
            "set tls.cert_file and tls.key_file (--cert-file, --key-file)"
        )
    else:
        message = f"TLS failed ({reason}); if the server speaks plain HTTP, use http://"
    return Failure(Outcome.UNREACHABLE, message)
