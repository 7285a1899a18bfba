"""Text for a terminal or a log."""

from datetime import UTC, datetime


def printable(text: str) -> str:
    """For what comes from servers and files."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def format_time(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}Z"
