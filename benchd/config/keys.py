"""How a configuration key is declared.

A key is one annotated field of a `Section`:

    seed: Annotated[int, Key("Seeds the random choices.", flag="--seed", workload=True)] = 0

Everything else is derived from that line: how YAML is read, the command-line flag, the keyword of
the Python API, the JSON Schema for editors and, for a probe, the workload fingerprint.
"""

import enum
import functools
import types
import typing
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, NamedTuple, NewType

import msgspec

Seconds = NewType("Seconds", float)  # written as 500ms, 30s or 1h30m
Fraction = NewType("Fraction", float)  # written as 5% or 0.05
PathOrName = NewType("PathOrName", str)  # a path if one exists, and else left as it is


@dataclass(frozen=True)
class Key:
    """The help text of a key, and its flag if it has one."""

    help: str
    _: KW_ONLY
    flag: str | None = None
    # Whether the key shapes latency, so that a change to it needs a new baseline. Every key of
    # a probe must say; no other key does.
    workload: bool | None = None
    # For a flag that is not written like the YAML value: turns its text into that value's form.
    parse_flag: Callable[[str], Any] | None = None
    repeatable: bool = False  # each use of the flag gives one pair of a mapping
    metavar: str | None = None


class ParsedBy(NamedTuple):
    """Marks a type whose text is read by this function, which raises ValueError."""

    parse: Callable[[str], Any]


class ListForm(enum.Enum):
    """Marks a list that may also be written without brackets."""

    WORDS = "`1, 2` is the same as `[1, 2]`"
    ONE_OR_MANY = "`a b` is the same as `[a b]`"


class Declared(NamedTuple):
    """A field of a section, with its declaration."""

    name: str
    type: Any
    key: Key
    required: bool
    default: Any  # None if it is required


def split_annotation(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """The bare type, and whatever it is annotated with."""
    if typing.get_origin(kind) is Annotated:
        bare, *marks = typing.get_args(kind)
        return bare, tuple(marks)
    return kind, ()


def alternatives(kind: Any) -> list[Any]:
    """The members of a union, other than None. Any other type is its own only member."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return [each for each in typing.get_args(kind) if each is not types.NoneType]
    return [kind]


def bare_type(kind: Any) -> Any:
    """The type without annotations and without None. Of a union, its first member."""
    first = alternatives(split_annotation(kind)[0])[0]
    return split_annotation(first)[0]


@functools.cache
def keys_of(section: type[msgspec.Struct]) -> dict[str, Declared]:
    """Raises TypeError if a field has no `Key`."""
    declared = {}
    for field in msgspec.structs.fields(section):
        keys = [mark for mark in split_annotation(field.type)[1] if isinstance(mark, Key)]
        if not keys:
            raise TypeError(f"{section.__name__}.{field.name} must be annotated with a Key")
        default = None if field.required else field.default
        if field.default_factory is not msgspec.NODEFAULT:
            default = field.default_factory()
        declared[field.name] = Declared(field.name, field.type, keys[0], field.required, default)
    return declared


def workload_keys(section: type[msgspec.Struct]) -> list[Declared]:
    """Raises TypeError if a key does not say, because it would silently share a baseline."""
    for each in keys_of(section).values():
        if each.key.workload is None:
            raise TypeError(f"{section.__name__}.{each.name} must set workload= in its Key")
    return [each for each in keys_of(section).values() if each.key.workload]
