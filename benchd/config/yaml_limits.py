"""Parses YAML into nodes, after a first pass has checked its size and depth against limits."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from benchd.core.errors import UserError
from benchd.core.tasks import TurnPacer

# Each limit counts aliases as if they were written out,
# since aliases can make a small file expand without bound.
MAX_VALUES, MAX_CHARS, MAX_DEPTH = 500_000, 64 << 20, 100

_TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is eight times as fast
_COMPOSER_BASES = (_Loader,) if issubclass(_Loader, Composer) else (Composer, _Loader)


def tree_of(data: bytes, path: Path) -> yaml.Node:
    try:
        _check_size(data)
        root: yaml.Node | None = _Composer(data).get_single_node()
    except _Refused as refused:
        raise UserError(f"{path}:{refused.args[0] + 1}: the file {refused.args[1]}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "nesting depth" in (error.problem or ""):  # libyaml reads ahead, up to its own limit
            raise UserError(f"{path}:{line + 1}: the file {_TOO_DEEP}") from None
        problem = re.sub(r" '[^']{4,}'$", "", error.problem or "")
        hint = ""
        if "\N{NO-BREAK SPACE}".encode() in data:
            hint = " (the file has no-break spaces; replace them with plain ones)"
        elif b"\t" in b"".join(data.split(b"\n", line + 1)[line : line + 1]):
            hint = " (indent with spaces, not tabs)"
        raise UserError(f"{path}:{line + 1}: not valid YAML: {problem}{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if root is None:
        raise UserError(f"{path} is empty")
    return root


class _Composer(*_COMPOSER_BASES):  # type: ignore[misc]
    """Builds the tree in Python from libyaml's events.

    libyaml's own composer is one call, which would keep the interpreter lock from a daemon's event
    loop. It also keeps two marks for each node, where one for each line is enough.
    """

    def __init__(self, data: bytes) -> None:
        _Loader.__init__(self, data)
        self.anchors: dict[str, yaml.Node] = {}
        self._pacer = TurnPacer()
        self._marks: dict[int, Any] = {}  # by line

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._pacer.pause_if_due()
        node: Any = super().compose_node(parent, index)
        mark = self._marks.setdefault(node.start_mark.line, node.start_mark)
        node.start_mark = node.end_mark = mark
        return node


class _Refused(Exception):
    """Its arguments are the line, counted from 0, and the reason."""


@dataclass(slots=True)
class _Size:
    values: int = 1
    chars: int = 0
    depth: int = 0


def _check_size(data: bytes) -> None:
    if found := re.search(rb"(?m)^%TAG", data):  # its prefix would be copied into every node
        raise _Refused(data.count(b"\n", 0, found.start()), "cannot have a %TAG directive")
    anchors: dict[str | None, _Size] = {}
    within: list[tuple[str | None, _Size]] = [(None, _Size())]  # the open collections
    values = chars = 0
    pacer = TurnPacer()
    for event in yaml.parse(data, _Loader):
        pacer.pause_if_due()
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, own = within.pop()
            anchors[anchor] = own
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.AliasEvent):
                own = anchors.get(event.anchor, _Size())
            elif isinstance(event, yaml.ScalarEvent):
                own = anchors[event.anchor] = _Size(chars=len(event.value.encode()))
            else:
                own = _Size(depth=1)
            values, chars = values + own.values, chars + own.chars
            if problem := _excess(values, chars, len(within) - 1 + own.depth):
                raise _Refused(event.start_mark.line if event.start_mark else 0, problem)
            if isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = _Size(depth=MAX_DEPTH)  # an alias inside it would never end
                within.append((event.anchor, own))
                continue
        else:
            continue
        parent = within[-1][1]
        parent.values += own.values
        parent.chars += own.chars
        parent.depth = max(parent.depth, own.depth + 1)


def _excess(values: int, chars: int, depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return _TOO_DEEP
    if values > MAX_VALUES:
        return f"expands to more than {MAX_VALUES:,} values"
    if chars > MAX_CHARS:
        return f"expands to more than {MAX_CHARS >> 20} MiB of text"
    return None
