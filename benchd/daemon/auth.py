"""The TLS and the password of the daemon's own port, and who is let in."""

import base64
import contextlib
import hmac
import re
import ssl
from collections.abc import Callable
from pathlib import Path

from benchd.core.errors import UserError
from benchd.transport.credentials import read_secret

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


class WebAuth:
    def __init__(
        self,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        password_file: Path | None = None,
    ) -> None:
        self.files = [file for file in (cert_file, key_file, password_file) if file]
        self.token: str | None = None  # with none, nothing can be changed
        self.certificate: str | None = None
        self.on_reread: Callable[[], None] = lambda: None
        self._cert_file, self._key_file, self._password_file = cert_file, key_file, password_file
        self._password: str | None = None
        self._latest: ssl.SSLContext | None = None
        self.reread()
        self.context = self._latest
        if self.context:  # a listener's context cannot be replaced, but a connection's can
            self.context.sni_callback = lambda tls, *_: setattr(tls, "context", self._latest)

    def reread(self) -> None:
        """Blocks, and raises UserError."""
        if self._password_file:
            self._password = read_secret(None, self._password_file)
        if self._cert_file:
            found = _CERTIFICATE.search(read_secret(None, self._cert_file))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            try:
                context.load_cert_chain(self._cert_file, self._key_file, password="")
            except OSError:
                raise UserError(
                    f"{self._cert_file} and {self._key_file or 'no key file'} are not "
                    "a PEM certificate and its unencrypted key"
                ) from None
            self._latest, self.certificate = context, found and found[0]
        self.on_reread()

    def may_read(self, authorization: str) -> bool:
        return (
            self._password is None
            or _holds(authorization, self._password, basic=True)
            or self.may_change(authorization)
        )

    def may_change(self, authorization: str) -> bool:
        """Never by basic auth, which a browser would send on behalf of any page."""
        return self.token is not None and _holds(authorization, self.token, basic=False)


def _holds(authorization: str, secret: str, basic: bool) -> bool:
    scheme, _, text = authorization.partition(" ")
    given = text.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    if basic and scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            given = base64.b64decode(text).partition(b":")[2]
    return hmac.compare_digest(given, secret.encode())
