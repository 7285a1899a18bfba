"""A receiver of notifications: where they go, in which format, and which are worth sending."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from benchd.config.keys import Key, Seconds
from benchd.config.section import Headers, Invalid, Secret, Section, check_headers, check_name
from benchd.config.url import MAX_URL_CHARS
from benchd.core.events import Severity

Format = Literal["alertmanager", "slack"]

MAX_RECEIVERS = 32
LONGEST_AFTER = 86_400  # seconds


class ReceiverConfig(Section, frozen=True):
    """A webhook that the daemon tells about incidents."""

    url: Annotated[
        str | Secret,
        Key("The URL of a webhook to tell about incidents.", flag="--notify", metavar="URL"),
    ]
    format: Annotated[
        Format | None,
        Key(
            "The webhook's payload. Default: slack for a URL of Slack's, otherwise alertmanager.",
            flag="--notify-format",
        ),
    ] = None
    min_severity: Annotated[
        Severity,
        Key(
            "The lowest severity to tell the webhook about. Default: critical.",
            flag="--notify-min-severity",
        ),
    ] = "critical"
    after: Annotated[
        Seconds,
        Key(
            "How long an outage must last before the webhook is told. Default: 3m.",
            flag="--notify-after",
        ),
    ] = Seconds(180.0)
    headers: Annotated[Headers, Key("HTTP headers to send, such as Authorization.")] = {}
    name: Annotated[
        str | None,
        Key("The receiver's name in metrics and the log. Default: its position, from 1."),
    ] = None

    def __post_init__(self) -> None:
        check_headers(self, self.headers)
        self.require(0 <= self.after <= LONGEST_AFTER, "after", "must be 1d or less")
        if self.name is not None:
            check_name(self, self.name)
        if isinstance(self.url, str) and (problem := webhook_url_problem(self.url)):
            raise Invalid("url", problem)


def receiver_names(receivers: tuple[ReceiverConfig, ...]) -> list[str]:
    """Not even the host of a URL is used, since some services put the secret there."""
    return [each.name or str(position) for position, each in enumerate(receivers, 1)]


def webhook_url_problem(url: str) -> str | None:
    """A webhook's URL is sent exactly as it is written. The answer never quotes it."""
    if len(url) > MAX_URL_CHARS:
        return f"is over the limit of {MAX_URL_CHARS:,} characters"
    if not url.lower().startswith(("http://", "https://")):
        return "must start with http:// or https://"
    if not (url.isascii() and url.isprintable()) or " " in url:
        return "must be ASCII without spaces; percent-encode any other character"
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and parts.hostname.encode("idna"):
            return None
    except ValueError:
        pass
    return "has a bad host or port"


def parse_external_url(url: str) -> str:
    """The address at which people reach the status page, without a slash at its end."""
    if problem := webhook_url_problem(url):
        raise ValueError(problem)
    if "@" in urlsplit(url).netloc or any(character in url for character in '?#<>|"'):
        raise ValueError("must have only a host, a port and a path")
    return url.rstrip("/")
