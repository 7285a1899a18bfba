"""Finds a row's fields by their meaning, and keeps track of which ones were used. No I/O."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from benchd.config.dataset_fields import (
    CONTENT_FIELDS,
    FIELD_NAMES,
    GENERATION_FIELDS,
    POOLING_FIELDS,
)
from benchd.config.flag_syntax import plain_value
from benchd.config.probe import MAX_TURNS
from benchd.core.request import POOLING_APIS
from benchd.workload.formats.reading import Reading
from benchd.workload.formats.values import structured
from benchd.workload.rows import Unusable

_PUNCTUATION = re.compile(r"[\W_]+")
_NUMBERED = re.compile(r"(.{1,60})[-_](\d{1,4})")  # GuideLLM's turns: prompt_0, prompt_1
_TRACE_MEANINGS = {"timestamp", "input_tokens", "output_tokens", "hash_ids"}
_TEXT_FIELDS = (
    *("stop", "tools", "tool_choice", "reasoning_effort", "encoding_format"),
    *("guided_regex", "guided_grammar"),
)
_MOST_LAYOUTS, _MOST_KEPT_CHARS = 256, 4096


def plain_name(name: str) -> str:
    return _PUNCTUATION.sub("", name.lower())


_PLAIN_NAMES = {meaning: [*map(plain_name, names)] for meaning, names in FIELD_NAMES.items()}
_SENT_NAMES = {plain_name(name): name for name in (*GENERATION_FIELDS, *POOLING_FIELDS)}
_KNOWN_NAMES = {name for names in _PLAIN_NAMES.values() for name in names} | _SENT_NAMES.keys()


class Layout(NamedTuple):
    """What the fields of a row mean. Most files have the same one in every row."""

    keys: dict[str, list[str]]  # by meaning, with the one that counts first
    sent: dict[str, str]  # by the name under which it is sent to the server
    numbered: list[dict[str, str]]  # for each turn, its keys by their names without the number
    more_images: list[str]  # the keys of MMMU's numbered images
    has_only_lengths: bool  # and perhaps a time and blocks

    @property
    def has_content(self) -> bool:
        return bool(self.numbered) or not self.keys.keys().isdisjoint(CONTENT_FIELDS)


def layout_of(names: Iterable[str], mapped: Mapping[str, str]) -> Layout:
    """`mapped` is the probe's `field`."""
    by_plain_name = {plain_name(name): name for name in names}
    own = {
        meaning: by_plain_name.pop(plain_name(name))
        for meaning, name in mapped.items()
        if name and plain_name(name) in by_plain_name
    }
    overruled = set(mapped)
    if any(mapped.get(meaning) for meaning in (*CONTENT_FIELDS, "input_tokens")):
        overruled.update(CONTENT_FIELDS)
    keys = {meaning: [key] for meaning, key in own.items()}
    for meaning, known in _PLAIN_NAMES.items():
        found = [by_plain_name[name] for name in known if name in by_plain_name]
        if found and meaning not in overruled:
            keys[meaning] = found
    sent = {
        name: by_plain_name[plain]
        for plain, name in _SENT_NAMES.items()
        if plain in by_plain_name and name not in overruled
    }
    numbered = _numbered_turns(by_plain_name.values(), mapped)
    images = [] if numbered or "images" in mapped else _numbered_images(by_plain_name.values())
    has_only_lengths = keys.keys() <= _TRACE_MEANINGS and not (sent or numbered)
    return Layout(keys, sent, numbered, images, has_only_lengths)


def _numbered_images(names: Iterable[str]) -> list[str]:
    found = filter(None, map(_NUMBERED.fullmatch, names))
    images = [(int(each[2]), each[0]) for each in found if plain_name(each[1]) == "image"]
    return [name for _, name in sorted(images)]


def without_number(name: str) -> str:
    """`prompt` for `prompt_1`."""
    return found[1] if (found := _NUMBERED.fullmatch(name)) else name


def overrule_output_lengths(reading: Reading) -> None:
    """Lists as ignored the fields that give nothing but an output length."""
    for name in reading.seen:
        for spelling in {name, without_number(name)}:
            meanings = layout_of([spelling], reading.options.fields).keys
            if not meanings.keys().isdisjoint(("output_tokens", "answer", "output")):
                reading.overruled.add(name)


def _numbered_turns(names: Iterable[str], mapped: Mapping[str, str]) -> list[dict[str, str]]:
    prompts = [plain_name(mapped["prompt"])] if "prompt" in mapped else _PLAIN_NAMES["prompt"]
    turns: dict[int, dict[str, str]] = {}
    for name in names:
        if (found := _NUMBERED.fullmatch(name)) and is_known(found[1], mapped):
            turns.setdefault(int(found[2]), {})[found[1]] = name
    in_order = (turns[number] for number in sorted(turns)[:MAX_TURNS])
    return [turn for turn in in_order if any(plain_name(name) in prompts for name in turn)]


def is_known(name: str, mapped: Mapping[str, str]) -> bool:
    """Whether a column may be of any use."""
    own = {plain_name(part) for path in mapped.values() for part in (path, path.split(".")[0])}
    names = {plain_name(name), plain_name(without_number(name))}
    return not (names.isdisjoint(_KNOWN_NAMES) and names.isdisjoint(own))


class Layouts:
    """Makes the `Fields` of each row of one file."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.values_are_text = False  # as in CSV
        self.pools = reading.options.api in POOLING_APIS
        self._paths = [name for name in reading.options.fields.values() if "." in name]
        self._known: dict[tuple[str, ...], Layout] = {}
        self._for_turns: dict[bool, Layouts] = {}

    def for_turns(self, are_numbered: bool) -> "Layouts":
        """For the turns inside a row. Each is one request, however much history it has."""
        if are_numbered not in self._for_turns:
            reading = copy.copy(self.reading)  # which shares the fields seen and used
            mapped = {key: name for key, name in reading.options.fields.items() if key != "turns"}
            reading.options = reading.options._replace(whole_conversations=False, fields=mapped)
            reading.row_formats = {}
            if are_numbered:  # the file has no fields of the names without a number
                reading.seen, reading.used = {}, {}
            self._for_turns[are_numbered] = Layouts(reading)
            self._for_turns[are_numbered].values_are_text = self.values_are_text
        return self._for_turns[are_numbered]

    def would_read(self, names: Iterable[str]) -> bool:
        """Whether a row with these fields has anything to send."""
        mapped = self.reading.options.fields
        names = list(names)
        layout = layout_of(names, mapped)
        has_path = any(path.partition(".")[0] in names for path in self._paths)
        return has_path or layout.has_content or "input_tokens" in layout.keys

    def fields(self, values: dict[str, Any]) -> "Fields":
        for path in self._paths:
            if path not in values and (inner := _at_path(values, path)) is not None:
                values = {**values, path: inner}
                self.reading.used[path.partition(".")[0]] = None
        if (layout := self._known.get(names := tuple(values))) is None:
            layout = layout_of(names, self.reading.options.fields)
            self.reading.see(names)
            if len(self._known) >= _MOST_LAYOUTS:
                self._known.clear()
            if sum(map(len, names)) <= _MOST_KEPT_CHARS:
                self._known[names] = layout
        return Fields(values, layout, self)


def _at_path(value: Any, path: str) -> Any:
    for step in path.split("."):
        value = structured(value)
        if isinstance(value, list) and step.isdecimal() and len(step) < 9:
            value = value[int(step)] if int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


class Fields:
    """The fields of one row. A field that is null counts as missing, as exports write it so."""

    __slots__ = ("is_body", "keys", "layout", "layouts", "reading", "values")

    def __init__(self, values: dict[str, Any], layout: Layout, layouts: Layouts) -> None:
        self.values, self.layout, self.keys = values, layout, layout.keys
        self.layouts, self.reading = layouts, layouts.reading
        self.is_body = False  # of a request as it was written for an API

    def key(self, meaning: str) -> str | None:
        """The name of the field with this meaning. It is not yet counted as used."""
        for key in self.keys.get(meaning, ()):
            if self.values[key] is not None:
                return key
        return None

    def peek(self, meaning: str) -> Any:
        key = self.key(meaning)
        return None if key is None else self.values[key]

    def use(self, key: str) -> Any:
        if key in self.reading.seen:  # which is bounded, whereas a file's names need not be
            self.reading.used[key] = None
        return self.values[key]

    def get(self, meaning: str) -> Any:
        for key in self.keys.get(meaning, ()):
            if self.values[key] is not None:
                return self.use(key)
        return None

    def is_mapped(self, meaning: str) -> bool:
        """Whether the user named the field, so that it counts even where it usually does not."""
        return bool(self.reading.options.fields.get(meaning))

    def sent(self, names: tuple[str, ...]) -> dict[str, Any]:
        """Those of these fields that the row has, as they go to the server."""
        found = {name: self.use(key) for name, key in self.layout.sent.items() if name in names}
        if not self.layouts.values_are_text:
            return found
        return {name: _cell_value(name, value) for name, value in found.items() if value}

    def name_format(self, name: str) -> None:
        self.reading.row_formats[name] = None


def _cell_value(name: str, cell: Any) -> Any:
    value = structured(cell)
    if not isinstance(value, str) or name in _TEXT_FIELDS:
        return value
    if isinstance(plain := plain_value(value.strip().replace(",", ".")), str):
        raise Unusable(f"the row's {name} is not a number, true, false or JSON")
    return plain
