"""The payload of a Slack incoming webhook. No I/O.

It is one `text`, which Slack and the chat services that imitate its webhooks all show. Slack reads
mentions and links only between < and >, so escaping those keeps a server's text from becoming one.
The other services also read a bare @channel, so each @ is followed by a space without width. The
details are in a code block, where no markup applies.
"""

from collections import Counter
from typing import Any

from benchd.core.text import plural
from benchd.notify.message import Message, Report

MAX_TEXT_CHARS = 3800  # Slack splits a text of over 4,000 characters into several messages
MAX_LINE_CHARS, MAX_DETAILS_CHARS = 600, 2400
MOST_IN_FULL = 3  # with more incidents than this, each gets one line of details

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": "@\u200b"})
_ICONS = {"critical": ":red_circle:", "warning": ":warning:", "resolved": ":white_check_mark:"}


def payload(message: Message) -> dict[str, Any]:
    reports = [each for each in message.reports if each.is_news]
    reports.sort(key=lambda each: list(_ICONS).index(_status(each)))
    is_brief = len(reports) > MOST_IN_FULL
    link = reports[0].link if len(reports) == 1 else f"{message.base_url}/"
    if len(link) > MAX_LINE_CHARS:
        link = f"{message.base_url}/"
    parts = [] if len(reports) == 1 else [_counts(reports)]
    footer = f"<{link.replace('&', '&amp;')}|Open the status page>" if link else ""
    room = MAX_TEXT_CHARS - len(footer) - sum(map(len, parts))
    for shown, report in enumerate(reports):
        text = _describe(report, is_brief, MAX_DETAILS_CHARS // min(len(reports), MOST_IN_FULL))
        room -= len(text) + 1
        if room < 0 < shown:
            parts.append(f"and {len(reports) - shown:,} more")
            break
        parts.append(text)
    return {
        "text": "\n".join([*parts, footer]).rstrip(),
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _status(report: Report) -> str:
    return report.severity if report.ended is None else "resolved"


def _counts(reports: list[Report]) -> str:
    counts = ", ".join(f"{n:,} {status}" for status, n in Counter(map(_status, reports)).items())
    return f"*{plural(len(reports), 'incident')}: {counts}*"


def _describe(report: Report, is_brief: bool, room: int) -> str:
    status = _status(report)
    tag = f"worse, {status}" if report.is_worse else status
    lines = [_escaped(line) for line in report.details]
    if is_brief:
        lines = [_escaped(report.gist)]
    while len(lines) > 2 and sum(map(len, lines)) > room:
        del lines[-2]  # the last line says since when
    details = "\n".join(lines)
    return f"{_ICONS[status]} *{_escaped(report.headline)}* ({tag})\n```{details}```"


def _escaped(text: str) -> str:
    escaped = text.translate(_ESCAPES)
    if len(escaped) <= MAX_LINE_CHARS:
        return escaped
    cut = escaped[:MAX_LINE_CHARS]
    if "&" in cut[-4:]:  # not in the middle of an escape
        cut = cut[: cut.rindex("&")]
    return f"{cut}..."
