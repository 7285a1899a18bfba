"""One receiver's URL and credentials, and the sending of a message to it.

The URL is a secret. The errors of the HTTP client quote it, so they are described here instead.
"""

import hashlib
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from benchd import __version__
from benchd.config.notify import Format, ReceiverConfig, receiver_names, webhook_url_problem
from benchd.config.section import Secret
from benchd.core.errors import UserError
from benchd.core.tasks import in_thread
from benchd.core.text import printable
from benchd.notify import alertmanager, slack
from benchd.notify.message import Message
from benchd.transport.credentials import header_values, read_secret
from benchd.transport.failure import retry_after
from benchd.transport.redaction import redact

TIMEOUT = 10.0  # seconds
MAX_ANSWER_BYTES, QUOTED_ANSWER_CHARS = 2048, 200
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")


class DeliveryError(Exception):
    """A message did not arrive. `wait` is the receiver's Retry-After, in seconds."""

    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


class Webhook(NamedTuple):
    """A receiver, with its secrets read."""

    name: str
    config: ReceiverConfig
    url: str
    headers: Mapping[str, str]

    def __repr__(self) -> str:
        return f"Webhook({self.name!r})"

    @property
    def key(self) -> str:
        """Identifies the receiver in the saved state, through reordering and rotated secrets."""
        url = self.config.url
        source = url if isinstance(url, str) else url.env or os.path.abspath(url.file or "")
        return hashlib.sha256(os.fsencode(source)).hexdigest()[:16]

    @property
    def format(self) -> Format:
        is_slack = urlsplit(self.url).hostname in _SLACK_HOSTS
        return self.config.format or ("slack" if is_slack else "alertmanager")

    async def send(self, message: Message, timeout: float = TIMEOUT) -> None:
        """Raises DeliveryError. It uses the proxy that the usual variables name."""
        import aiohttp
        from yarl import URL

        is_slack = self.format == "slack"
        body = await in_thread(  # an outage of a whole fleet makes it long
            lambda: slack.payload(message) if is_slack else alertmanager.payload(message, self.name)
        )
        own = {"Content-Type": "application/json", "User-Agent": f"benchd/{__version__}"}
        try:
            async with (
                aiohttp.ClientSession(
                    timeout=aiohttp.ClientTimeout(timeout), headers=own
                ) as session,
                session.post(
                    URL(self.url, encoded=True),  # a signature covers the URL as it is written
                    data=msgspec.json.encode(body),
                    headers=self.headers,
                    allow_redirects=False,
                    proxy=_proxy_for(self.url),
                ) as response,
            ):
                if 200 <= response.status < 300:
                    return
                answer = await response.content.read(MAX_ANSWER_BYTES)
        except TimeoutError:
            raise DeliveryError(f"no answer within {timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            to_proxy = isinstance(error, aiohttp.ClientProxyConnectionError)
            failed = "cannot connect to the proxy" if to_proxy else "cannot connect"
            raise DeliveryError(f"{failed}: {_describe(error.os_error)}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise DeliveryError(f"the exchange failed ({type(error).__name__})") from None
        wait = retry_after({name.lower(): value for name, value in response.raw_headers})
        raise DeliveryError(f"HTTP {response.status}: {self._quote(answer)}".rstrip(": "), wait)

    def _quote(self, answer: bytes) -> str:
        """The receiver's own words, such as Slack's `no_service`. They may repeat the URL."""
        if answer.lstrip().startswith(b"<"):
            return "an HTML page"
        secrets = [self.url.partition("://")[2], *self.headers.values()]
        parts = {part for each in secrets for part in re.split(r"[/?&=:@ ]", each) if len(part) > 3}
        text = answer.decode(errors="replace")
        return printable(redact(text, frozenset(parts), QUOTED_ANSWER_CHARS))


def read_webhooks(receivers: tuple[ReceiverConfig, ...]) -> list[Webhook]:
    """Reads files, and raises UserError."""
    webhooks = []
    for name, config in zip(receiver_names(receivers), receivers, strict=True):
        try:
            webhooks.append(
                Webhook(name, config, _read_url(config.url), header_values(config.headers))
            )
        except UserError as error:
            raise UserError(f"receiver {name}: {error}") from None
    return webhooks


def _read_url(setting: str | Secret) -> str:
    url = setting if isinstance(setting, str) else read_secret(setting.env, setting.file)
    if problem := webhook_url_problem(url):
        raise UserError(f"its URL {problem}")
    return url


def webhook_files(receivers: tuple[ReceiverConfig, ...]) -> set[Path]:
    """The files of secrets, which the daemon reads again when they change."""
    values = [value for each in receivers for value in (each.url, *each.headers.values())]
    return {value.file for value in values if isinstance(value, Secret) and value.file}


def _proxy_for(url: str) -> str | None:
    """aiohttp's own reading of the environment would also send the passwords in ~/.netrc."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted, or is for another name"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    number = getattr(error, "errno", None)
    if number and number > 0:
        return os.strerror(number).lower()
    return "its host name cannot be resolved" if number else "none of its addresses answers"
