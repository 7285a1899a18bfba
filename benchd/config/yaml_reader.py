"""Reads YAML into the schema's structs, and says where a mistake is.

Scalars are read by the type that the schema expects, not by YAML's guesses, so `model: 3.10`
and `team: no` stay as they were typed. Errors never quote a value, which could be a secret.
"""

import difflib
import functools
import os
import re
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import yaml

from benchd.config.discovery import FileSd
from benchd.config.probe import Media
from benchd.config.root import Config
from benchd.config.section import Fraction, Invalid, Seconds, Section
from benchd.config.target import EnergyConfig
from benchd.config.yaml_limits import tree_of
from benchd.core.errors import UserError
from benchd.core.files import read_file
from benchd.core.units import parse_duration, parse_fraction

MAX_WORDS = 10_000

T = TypeVar("T")
_LISTS_OF_WORDS = ("gpus", "rate", "concurrency", "power_limit")  # `1, 2` is as good as `[1, 2]`
_LISTS_OFTEN_OF_ONE = ("settings", "active_hours", "files")
_SHORT_FORMS = {EnergyConfig: "source", FileSd: "files", Media: None}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false"}


def load_config(path: Path) -> Config:
    return load(path, Config)


def load(path: Path, schema: type[T]) -> T:
    root = tree_of(read_file(path), path)
    return typing.cast(T, _Reader(path).read(root, schema, "the file"))


def media_key(text: str) -> str:
    return "size" if re.fullmatch(r"[\d. ]+([x×] ?\d+|m?s|m)?", text.lower()) else "path"


def split_list(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def plain_value(text: str) -> Any:
    """An untyped scalar: a JSON number, true, false or null if it reads as one, else text."""
    try:
        return msgspec.json.decode("null" if text == "~" else text.lower(), type=_Scalar)
    except msgspec.DecodeError:
        return float(text) if re.fullmatch(r"-?(\.\d+|\d+\.)", text) else text


_Scalar: Any = int | float | bool | None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, node: yaml.Node, kind: Any, key: str) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is Annotated:  # with the function that reads it
            return self._single(node, arguments[1], key)
        if kind is Any:
            return self._untyped(node, key)
        if origin in (typing.Union, types.UnionType):
            options = [option for option in arguments if option is not types.NoneType]
            # Where there is a short and a long form, the schema lists the short one first.
            return self.read(node, options[-1 if isinstance(node, yaml.MappingNode) else 0], key)
        if origin is tuple:
            if isinstance(node, yaml.ScalarNode) and key in _LISTS_OF_WORDS:
                if len(words := split_list(node.value)) > MAX_WORDS:
                    raise self._error(node, f"{key} is over the limit of {MAX_WORDS:,} items")
                items = [yaml.ScalarNode("", word, node.start_mark) for word in words]
                node = yaml.SequenceNode("", items)
            elif isinstance(node, yaml.ScalarNode) and key in _LISTS_OFTEN_OF_ONE:
                node = yaml.SequenceNode("", [node])
            if not isinstance(node, yaml.SequenceNode):
                raise self._error(node, f"{key} must be a list: start each item with '- '")
            return tuple(self.read(item, arguments[0], f"an item of {key}") for item in node.value)
        if origin is dict:
            pairs = self._pairs(node, key).items()
            return {name: self.read(value, arguments[1], key) for name, (_, value) in pairs}
        if kind in _SHORT_FORMS and not isinstance(node, yaml.MappingNode):
            short = _SHORT_FORMS[kind] or media_key(str(node.value))
            name = yaml.ScalarNode("", short, node.start_mark, node.end_mark)
            node = yaml.MappingNode("", [(name, node)], node.start_mark)
        if isinstance(kind, type) and issubclass(kind, Section):
            return self._section(node, kind, key)
        if (
            key == "tokenizer"
            and isinstance(node, yaml.ScalarNode)
            and os.path.exists(self._path.parent / node.value)
        ):
            return str((self._path.parent / node.value).resolve())
        return self._single(node, lambda text: self._scalar(text, kind), key)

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
        if kind is Path:
            if "\0" in text:
                raise ValueError("is no file's name")
            return self._path.parent / os.path.expanduser(text)
        if typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            if (choice := re.sub(r"[.\s]", "", text.lower())) not in choices:
                raise ValueError(f"must be one of {', '.join(choices)}")
            return choice
        try:
            return _BOOLEANS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise ValueError(f"must be {_WORDS[kind]}") from None

    def _untyped(self, node: yaml.Node, key: str) -> Any:
        if isinstance(node, yaml.MappingNode):
            found = self.read(node, dict[str, Any], key)
            return (
                {"npy": str(self._scalar(str(found["npy"]), Path))}
                if found.keys() == {"npy"}
                else found
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, Any, key) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else plain_value(node.value)

    def _section(self, node: yaml.Node, kind: type[Section], key: str) -> Section:
        fields, pairs = _fields(kind), self._pairs(node, key)
        values = {}
        for name, (name_node, value) in pairs.items():
            if name.startswith("x-"):  # a place for anchors
                continue
            if name not in fields:
                raise self._error(name_node, _unknown_key(name, list(fields)))
            if value.tag != "tag:yaml.org,2002:null":
                values[name] = self.read(value, fields[name].type, name)
        for field in fields.values():
            if field.required and field.name not in values:
                raise self._error(node, f"{key} needs {field.name}")
        try:
            return kind(**values)
        except Invalid as error:
            place = pairs[error.key][0] if error.key in pairs else node
            raise self._error(place, str(error)) from None

    def _pairs(self, node: yaml.Node, key: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{key} must be written as `key: value` pairs")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(name, "a key must be a plain word")
            if name.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for inherited, pair in self._pairs(source, "<<").items():
                        merged.setdefault(inherited, pair)
            elif name.value in own:
                raise self._error(name, f"{_shown(name.value)} is given twice")
            else:
                own[name.value] = (name, value)
        return merged | own

    def _error(self, node: yaml.Node, message: str) -> UserError:
        return UserError(f"{self._path}:{node.start_mark.line + 1}: {message}")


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
