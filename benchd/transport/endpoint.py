"""A server's address, with the credentials that are needed to connect to it."""

import ssl
from collections.abc import Mapping

from msgspec import Struct

from benchd.config.url import Address
from benchd.core.text import printable

MAX_MESSAGE_CHARS = 400
_MAX_RAW_CHARS = 8 * MAX_MESSAGE_CHARS  # bounds the work, yet allows for collapsed white space


class TlsCredentials(Struct, frozen=True):
    """TLS settings: a context for HTTP, and the same files' contents for gRPC."""

    context: ssl.SSLContext
    server_name: str
    ca: bytes | None
    certificate: bytes | None
    key: bytes | None


class Endpoint(Struct, frozen=True):
    """An address, its TLS settings, the headers to send, and the secrets to redact in messages."""

    address: Address
    security: TlsCredentials | None = None
    headers: Mapping[str, str] = {}
    secrets: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"

    def without_secrets(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "<secret>")
        return text

    def printable(self, text: str) -> str:
        """A server's message as one short line, without secrets or control characters."""
        line = printable(self.without_secrets(text)[:_MAX_RAW_CHARS])
        return line if len(line) <= MAX_MESSAGE_CHARS else line[: MAX_MESSAGE_CHARS - 3] + "..."
