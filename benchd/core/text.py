"""Text for a terminal or a log."""

from datetime import UTC, datetime


def printable(text: str) -> str:
    """The text as one line without control characters, for text from servers and files."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def format_time(time: float) -> str:
    """A Unix time as a date and time in UTC."""
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}Z"
