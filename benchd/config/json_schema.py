"""A JSON Schema of the configuration, with which editors complete and explain its keys.

It is generated from the keys' declarations, and accepts every spelling that yaml_reader.py does.
Rules between keys are beyond it: `benchd check --offline` applies those.
"""

import typing
from pathlib import Path
from typing import Any, Literal

from benchd.config.keys import (
    Declared,
    Fraction,
    ListForm,
    ParsedBy,
    PathOrName,
    Seconds,
    alternatives,
    keys_of,
    split_annotation,
)
from benchd.config.section import Section
from benchd.config.yaml_reader import BOOLEANS

Schema = dict[str, Any]

# An editor parses `model: 3.10` as a number, which benchd reads as text.
_TEXT: Schema = {"type": ["string", "number", "boolean"]}
_SCALARS: dict[Any, Schema] = {
    str: _TEXT,
    Path: _TEXT,
    PathOrName: _TEXT,
    int: {"type": ["integer", "string"], "pattern": r"^\s*[-+]?[\d_]+\s*$"},
    float: {"type": ["number", "string"], "pattern": r"^\s*[-+]?[\d_.]+([eE][-+]?\d+)?\s*$"},
    bool: {"anyOf": [{"type": "boolean"}, {"enum": list(BOOLEANS)}]},
    Seconds: {
        "type": ["number", "string"],
        "pattern": r"^\s*([\d.]+|([\d.]+ ?([uUmM]?[sS]|[mMhHdD]) ?)+)\s*$",
    },
    Fraction: {"type": ["number", "string"], "pattern": r"^\s*[\d.]+\s*%?\s*$"},
    Any: {},
}


def json_schema(root: type[Section], title: str) -> Schema:
    definitions: dict[str, Schema] = {}
    top = _section(root, definitions)
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": title, **top, "definitions": definitions}


def _section(section: type[Section], definitions: dict[str, Schema]) -> Schema:
    keys = keys_of(section)
    return {
        "type": "object",
        "properties": {name: _property(each, definitions) for name, each in keys.items()},
        "required": [name for name, each in keys.items() if each.required],
        "patternProperties": {"^(x-|<<$)": {}},
        "additionalProperties": False,
    }


def _property(declared: Declared, definitions: dict[str, Schema]) -> Schema:
    forms = [_of_type(declared.type, definitions)]
    if not declared.required:
        forms.append({"type": "null"})
    schema = {"description": declared.key.help, "anyOf": forms}
    if isinstance(declared.default, str | int | float) and declared.default != "":
        return schema | {"default": declared.default}
    return schema


def _of_type(annotated: Any, definitions: dict[str, Schema]) -> Schema:
    kind, marks = split_annotation(annotated)
    if any(isinstance(mark, ParsedBy) for mark in marks):
        return _TEXT
    if any(isinstance(mark, ListForm) for mark in marks):
        return {"anyOf": [_of_type(kind, definitions), _TEXT]}
    if (forms := alternatives(kind)) != [kind]:
        schemas = [_of_type(form, definitions) for form in forms]
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        # The pattern adds the other spellings that are read, such as `llama.cpp` and `vLLM`.
        spelled = "|".join("[. ]*".join(f"[{c}{c.upper()}]" for c in word) for word in arguments)
        return {
            "anyOf": [{"enum": list(arguments)}, {"type": "string", "pattern": f"^({spelled})$"}]
        }
    if origin is tuple:
        return {"type": "array", "items": _of_type(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of_type(arguments[1], definitions)}
    if isinstance(kind, type) and issubclass(kind, Section):
        if kind.__name__ not in definitions:
            definitions[kind.__name__] = _section(kind, definitions)
        reference = {"$ref": f"#/definitions/{kind.__name__}"}
        return {"anyOf": [reference, _TEXT]} if kind.short_key("") else reference
    return _SCALARS[kind]
