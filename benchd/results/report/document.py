"""Assembles an HTML page that has no outside assets and no script.

Parameters called `parts` or `figures` are HTML, from this module or from `plot.figure`. Every other
string is text, and is escaped. A container with nothing in it comes out as nothing.
"""

from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Literal, NamedTuple

from benchd import __version__
from benchd.results.report.formats import Table, as_html


class Tile(NamedTuple):
    """A headline figure, with a line of detail below it."""

    name: str
    value: str
    detail: str = ""
    is_bad: bool = False


def document(title: str, *parts: str) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    body = "\n".join(filter(None, parts))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)} · benchd report</title><style>{style}</style>
<header><p>benchd report</p><h1>{escape(title)}</h1></header>
<main>{body}</main>
<footer>Made by benchd {__version__}</footer></html>
"""


def section(title: str, *parts: str, about: str = "") -> str:
    if not any(parts):
        return ""
    return f"<section><h2>{escape(title)}</h2>{paragraph(about)}{''.join(parts)}</section>"


def collapsible(title: str, *parts: str, about: str = "", is_open: bool = False) -> str:
    """Parts that a click on the title shows or hides. `about` stands beside the title."""
    if not any(parts):
        return ""
    summary = f"<summary>{escape(title)}<small> {escape(about)}</small></summary>"
    return f"<details{' open' * is_open}>{summary}{''.join(parts)}</details>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>" if text else ""


def notice(lines: Iterable[str], is_bad: bool = False) -> str:
    """Sentences that the reader must not miss."""
    return _wrapped("div", "notice bad" if is_bad else "notice", map(paragraph, lines))


def facts(values: Mapping[str, str]) -> str:
    """Names with their values. An empty value is left out."""
    items = (
        f"<div><dt>{escape(name)}</dt><dd>{escape(value)}</dd></div>"
        for name, value in values.items()
        if value
    )
    return _wrapped("dl", "facts", items)


def tiles(headlines: Iterable[Tile]) -> str:
    items = (
        f'<div class="tile{" bad" * tile.is_bad}"><dt>{escape(tile.name)}</dt>'
        f'<dd class="value">{escape(tile.value)}</dd><dd>{_clauses(tile.detail)}</dd></div>'
        for tile in headlines
    )
    return _wrapped("dl", "tiles", items)


def _clauses(text: str) -> str:
    """So that a line breaks after a comma, and not between a number and its unit."""
    return "<span>" + escape(text).replace(", ", ",</span> <span>") + "</span>"


def table(content: Table, columns: Literal["numbers", "words", "numbers and notes"]) -> str:
    """`columns` says what follows the first column, which decides alignment and wrapping."""
    style = columns.replace(" ", "-")
    return _wrapped("div", style, [as_html(content)]) if content.rows else ""


def grid(figures: Iterable[str], are_large: bool = False) -> str:
    """Plots side by side: up to three, or two large ones."""
    return _wrapped("div", "plots large" if are_large else "plots", figures)


def _wrapped(tag: str, style: str, parts: Iterable[str]) -> str:
    content = "".join(parts)
    return f'<{tag} class="{style}">{content}</{tag}>' if content else ""
