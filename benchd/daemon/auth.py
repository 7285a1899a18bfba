"""TLS and authentication for the daemon's web port."""

import base64
import contextlib
import hmac
import re
import ssl
from pathlib import Path

from benchd.core.errors import UserError
from benchd.transport.credentials import read_secret

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


class WebAuth:
    """The certificate and the read password of the web port. Raises UserError for a bad file."""

    def __init__(
        self,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        password_file: Path | None = None,
    ) -> None:
        self.files = [file for file in (cert_file, key_file, password_file) if file]
        self.certificate: str | None = None
        self._cert_file, self._key_file, self._password_file = cert_file, key_file, password_file
        self._password: str | None = None
        self._latest_context: ssl.SSLContext | None = None
        self.reread()
        self.context = self._latest_context
        if self.context:  # a listener's context cannot be replaced, but a connection's can
            self.context.sni_callback = self._use_latest_context

    def _use_latest_context(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        assert self._latest_context is not None
        connection.context = self._latest_context

    def reread(self) -> None:
        """Reads the files again. Blocks, and raises UserError."""
        if self._password_file:
            self._password = read_secret(None, self._password_file)
        if self._cert_file:
            found = _CERTIFICATE.search(read_secret(None, self._cert_file))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            try:
                context.load_cert_chain(self._cert_file, self._key_file, password="")
            except OSError:
                files = " with ".join(str(f) for f in (self._cert_file, self._key_file) if f)
                raise UserError(
                    f"{files} is not a PEM certificate and its unencrypted private key"
                ) from None
            self._latest_context = context
            self.certificate = found[0] if found else None

    def may_read(self, authorization: str) -> bool:
        """Whether the Authorization header has the password, or no password is needed."""
        if self._password is None:
            return True
        given = _bearer_token(authorization) or _basic_password(authorization)
        return hmac.compare_digest(given, self._password.encode())


def has_admin_token(authorization: str, token: str | None) -> bool:
    """Basic auth does not count, because a browser would send it on behalf of any page."""
    return token is not None and hmac.compare_digest(_bearer_token(authorization), token.encode())


def _bearer_token(authorization: str) -> bytes:
    scheme, _, token = authorization.partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _basic_password(authorization: str) -> bytes:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return b""
