"""Reads YAML into the configuration's structs, and says where a mistake is.

Scalars are read by the type that the key declares, not by YAML's guesses, so `model: 3.10` and
`team: no` stay as they were typed. Errors never quote a value, which could be a secret.

Flags and the keywords of the Python API are turned into the same nodes by options.py, so all
three are read and checked here.
"""

import difflib
import functools
import os
import re
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import yaml

from benchd.config.flag_syntax import plain_value, split_list
from benchd.config.keys import (
    Fraction,
    ListForm,
    ParsedBy,
    PathOrName,
    Seconds,
    alternatives,
    split_annotation,
)
from benchd.config.root import Config
from benchd.config.section import Invalid, Section
from benchd.config.yaml_limits import tree_of
from benchd.core.errors import UserError
from benchd.core.files import read_file, user_path
from benchd.core.tasks import TurnPacer
from benchd.core.units import parse_duration, parse_fraction

MAX_WORDS = 10_000
NULL_TAG = "tag:yaml.org,2002:null"
SWITCH_TAG = "!switch"  # true or false itself, as opposed to text that reads as one
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

T = TypeVar("T")
_NEEDS_PAIRS = "must be written as `key: value` pairs"
_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false"}


def load_config(path: Path) -> Config:
    return load(path, Config)


def load(path: Path, kind: type[T]) -> T:
    def error_at(node: yaml.Node, message: str) -> UserError:
        return UserError(f"{path}:{node.start_mark.line + 1}: {message}")

    root = tree_of(read_file(path), path)
    value = NodeReader(path.parent, error_at).read(root, kind, "the file")
    _take_apart(root)
    return typing.cast(T, value)


def _take_apart(root: yaml.Node) -> None:
    """Frees the nodes one by one. Freeing a large tree at once would hold the interpreter lock."""
    parts: list[Any] = [root]
    pacer = TurnPacer()
    while parts:
        pacer.pause_if_due()
        if isinstance(part := parts.pop(), tuple):
            parts += part
        elif isinstance(part, yaml.CollectionNode):
            parts += part.value
            part.value = []


class NodeReader:
    """Turns YAML nodes into values of a declared type. Paths are relative to `folder`."""

    def __init__(self, folder: Path, error_at: Callable[[yaml.Node, str], UserError]) -> None:
        self._folder, self._error, self._pacer = folder, error_at, TurnPacer()

    def read(self, node: yaml.Node, kind: Any, key: str) -> Any:
        """`key` names the node in a message."""
        kind, marks = split_annotation(kind)
        for mark in marks:
            if isinstance(mark, ParsedBy):
                return self._single(node, mark.parse, key)
            if isinstance(mark, ListForm) and isinstance(node, yaml.ScalarNode):
                node = self._as_list(node, mark, key)
        if kind is Any:
            return self._untyped(node, key)
        if (forms := alternatives(kind)) != [kind]:
            # Where there is a short and a long form, the declaration lists the short one first.
            return self.read(node, forms[-1 if isinstance(node, yaml.MappingNode) else 0], key)
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is tuple:
            if not isinstance(node, yaml.SequenceNode):
                raise self._error(node, f"{key} must be a list: start each item with '- '")
            return tuple(self.read(item, arguments[0], f"an item of {key}") for item in node.value)
        if origin is dict:
            pairs = self._pairs(node, key).items()
            return {name: self.read(value, arguments[1], key) for name, (_, value) in pairs}
        if isinstance(kind, type) and issubclass(kind, Section):
            return self._section(node, kind, key)
        if node.tag == SWITCH_TAG and kind is not bool:
            raise self._error(node, f"{key} needs a value other than true or false")
        return self._single(node, lambda text: self._scalar(text, kind), key)

    def _as_list(self, node: yaml.ScalarNode, form: ListForm, key: str) -> yaml.SequenceNode:
        if form is ListForm.ONE_OR_MANY:
            return yaml.SequenceNode("", [node])
        if len(words := split_list(node.value)) > MAX_WORDS:
            raise self._error(node, f"{key} is over the limit of {MAX_WORDS:,} items")
        return yaml.SequenceNode("", [yaml.ScalarNode("", word, node.start_mark) for word in words])

    def _single(self, node: yaml.Node, parse: Callable[[str], Any], key: str) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, f"{key} must be a single value")
        try:
            return parse(node.value)
        except ValueError as error:
            raise self._error(node, f"{key} {error}") from None

    def _scalar(self, text: str, kind: Any) -> Any:
        if kind is str:
            return text
        if kind is Seconds:
            return parse_duration(text)
        if kind is Fraction:
            return parse_fraction(text)
        if kind is PathOrName:
            path = self._folder / text
            return str(path.resolve()) if text and os.path.exists(path) else text
        if kind is Path:
            if "\0" in text:
                raise ValueError("is not a valid file name")
            return self._folder / user_path(text)
        if typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            if (choice := re.sub(r"[.\s]", "", text.lower())) not in choices:
                raise ValueError(f"must be one of {', '.join(choices)}")
            return choice
        try:
            return BOOLEANS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise ValueError(f"must be {_DESCRIPTIONS[kind]}") from None

    def _untyped(self, node: yaml.Node, key: str) -> Any:
        if isinstance(node, yaml.MappingNode):
            found = self.read(node, dict[str, Any], key)
            if found.keys() == {"npy"}:  # a tensor's file, which is relative like any other path
                return {"npy": str(self._scalar(str(found["npy"]), Path))}
            return found
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, Any, key) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else plain_value(node.value)

    def _section(self, node: yaml.Node, kind: type[Section], key: str) -> Section:
        if not isinstance(node, yaml.MappingNode) and (short := kind.short_key(str(node.value))):
            name = yaml.ScalarNode("", short, node.start_mark, node.end_mark)
            node = yaml.MappingNode("", [(name, node)], node.start_mark)
        self._pacer.pause_if_due()
        fields = _fields(kind)
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{key} {_NEEDS_PAIRS}; its keys are {', '.join(fields)}")
        pairs = self._pairs(node, key)
        values = {}
        for field_name, (name_node, value) in pairs.items():
            if field_name.startswith("x-") and name_node.start_mark:  # a file's place for anchors
                continue
            if field_name not in fields:
                raise self._error(name_node, _unknown_key(field_name, list(fields)))
            if value.tag != NULL_TAG:
                values[field_name] = self.read(value, fields[field_name].type, field_name)
        for field in fields.values():
            if field.required and field.name not in values:
                raise self._error(node, f"{key} needs {field.name}")
        try:
            return kind(**values)
        except Invalid as error:
            place = pairs[error.key][0] if error.key in pairs else node
            raise self._error(place, str(error)) from None

    def _pairs(self, node: yaml.Node, key: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """The nodes of each key and value by name, with those that `<<` merges in."""
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{key} {_NEEDS_PAIRS}")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        written = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(name, "a key must be a plain word")
            if name.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for inherited, pair in self._pairs(source, "<<").items():
                        merged.setdefault(inherited, pair)
            elif name.value in written:
                raise self._error(name, f"{_shown(name.value)} is given twice")
            else:
                written[name.value] = (name, value)
        return merged | written


@functools.cache
def _fields(kind: type[Section]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def _shown(name: str) -> str:
    """With no space after its colon, `token:abc` is one key. Show only the part before it."""
    return repr(re.split(r"[:= ]", name)[0][:40])


def _unknown_key(name: str, known: list[str]) -> str:
    if ":" in name:
        return f"put a space after the colon of {_shown(name)}"
    nearest = difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys here are {', '.join(known)}"
    return f"unknown key {_shown(name)}; {hint}"
