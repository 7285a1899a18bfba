"""A server's address, with the credentials that are needed to connect to it."""

import functools
import ssl
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from benchd.config.url import Address
from benchd.core.text import printable
from benchd.transport.proxy import Proxy
from benchd.transport.redaction import redact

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
    """An address, its TLS settings and proxy, the headers to send, and the secrets to hide.

    `secrets` are hidden in free text. `credentials` are those that are hidden in identifiers too.
    """

    address: Address
    security: TlsCredentials | None = None
    headers: Mapping[str, str] = {}
    secrets: frozenset[str] = frozenset()
    credentials: frozenset[str] = frozenset()
    proxy: Proxy | None = None

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"

    def hiding_secrets_of(self, other: "Endpoint") -> "Endpoint":
        if other.secrets <= self.secrets and other.credentials <= self.credentials:
            return self
        secrets, credentials = self.secrets | other.secrets, self.credentials | other.credentials
        return replace(self, secrets=secrets, credentials=credentials)

    def without_secrets(self, text: str, quoted_from: int = 0) -> str:
        """For text to quote from. It is cut well after the offset at which the quotation starts."""
        return redact(text, self.secrets, quoted_from + _MAX_RAW_CHARS)

    def printable(self, text: str) -> str:
        """A server's message as one short line, without secrets or control characters."""
        return _short_line(self.without_secrets(text))

    def identifier(self, text: str) -> str:
        """Like `printable`, for a name such as a model's, which a guess must not garble."""
        return _identifier(text[: _MAX_RAW_CHARS * 2], self.credentials)


@functools.lru_cache(maxsize=64)  # every record has a model's name and a finish reason
def _identifier(text: str, credentials: frozenset[str]) -> str:
    return _short_line(redact(text, credentials, _MAX_RAW_CHARS))


def _short_line(text: str) -> str:
    line = printable(text)
    return line if len(line) <= MAX_MESSAGE_CHARS else line[: MAX_MESSAGE_CHARS - 3] + "..."
