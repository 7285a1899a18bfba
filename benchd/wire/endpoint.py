"""Where a server is, and what it takes to be let in."""

import ssl
from collections.abc import Mapping

from msgspec import Struct

from benchd.text import printable

MAX_MESSAGE_CHARS = 400


class Address(Struct, frozen=True):
    """A URL without its credentials. Its text leaves out the query too, which may hold a key."""

    scheme: str
    host: str
    port: int
    path: str = ""
    query: str = ""

    @property
    def grpc(self) -> bool:
        return self.scheme.startswith("grpc")

    @property
    def secure(self) -> bool:
        return self.scheme in ("https", "grpcs")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"


class Security(Struct, frozen=True):
    """TLS settings: a context for HTTP, and the same files' contents for gRPC."""

    context: ssl.SSLContext
    server_name: str
    ca: bytes | None
    certificate: bytes | None
    key: bytes | None


class Endpoint(Struct, frozen=True):
    address: Address
    security: Security | None = None
    headers: Mapping[str, str] = {}
    secrets: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"

    def without_secrets(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "<secret>")
        return text

    def printable(self, text: str) -> str:
        """A server's words as one short line, without secrets or control characters."""
        line = printable(self.without_secrets(text)[: MAX_MESSAGE_CHARS * 8])
        return line if len(line) <= MAX_MESSAGE_CHARS else line[: MAX_MESSAGE_CHARS - 3] + "..."
