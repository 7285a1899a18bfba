"""A Triton model's configuration, and the input tensors that it calls for."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from benchd.record import Request, UserError

# Names that changed between releases, or that differ from OpenAI's.
_OTHER_NAMES = {"seed": "random_seed", "min_tokens": "min_length", "stop": "stop_words"}
_OPTIONAL_OUTPUTS = ("num_input_tokens", "num_output_tokens", "finish_reason")


class Tensor(Struct, frozen=True):
    name: str
    data_type: str = ""
    optional: bool = False


class _Policy(Struct, frozen=True):
    decoupled: bool = False


class _Parameter(Struct, frozen=True):
    string_value: str = ""


class ModelConfig(Struct, frozen=True):
    name: str = ""
    max_batch_size: int = 0
    input: tuple[Tensor, ...] = ()
    output: tuple[Tensor, ...] = ()
    parameters: dict[str, _Parameter] = {}
    model_transaction_policy: _Policy = _Policy()

    @property
    def input_types(self) -> dict[str, str]:
        return {tensor.name: tensor.data_type.removeprefix("TYPE_") for tensor in self.input}

    @property
    def generates_text(self) -> bool:
        inputs = self.input_types
        return "text_input" in inputs and bool({"max_tokens", "sampling_parameters"} & set(inputs))

    @property
    def accumulates(self) -> bool:
        setting = self.parameters.get("accumulate_tokens", _Parameter()).string_value
        return setting.lower() in ("true", "yes", "1", "t")


def check_usable(model: ModelConfig, extra: Mapping[str, Any]) -> None:
    if not model.generates_text:
        raise UserError(
            f"the model {model.name} takes neither text_input with max_tokens nor text_input "
            "with sampling_parameters; choose one that does, such as the ensemble"
        )
    if not model.model_transaction_policy.decoupled:
        raise UserError(f"the model {model.name} cannot stream; deploy it as decoupled")
    sent = inputs_for(model, Request("", 1), extra)
    for tensor in model.input:
        if not tensor.optional and tensor.name not in sent:
            raise UserError(f"the model {model.name} requires {tensor.name}; set it in extra")


def inputs_for(
    model: ModelConfig, request: Request, extra: Mapping[str, Any]
) -> dict[str, list[Any]]:
    """Each input's elements. Only declared inputs are sent: over HTTP, Triton ignores others."""
    declared = model.input_types
    wanted: dict[str, Any] = {
        "text_input": request.prompt,
        "stream": True,
        "exclude_input_in_output": True,
        **{f"return_{output}": True for output in _OPTIONAL_OUTPUTS},
    }
    if "max_tokens" in declared:
        wanted["max_tokens"] = request.output_tokens
        if request.force_length and not {"stop", "stop_words"} & set(extra):
            wanted["min_tokens"] = request.output_tokens
        for field in extra:
            if not _declared_name(field, declared):
                inputs = ", ".join(declared)
                raise UserError(f"extra has {field}, but {model.name} takes only {inputs}")
    else:
        sampling = {"max_tokens": request.output_tokens, "ignore_eos": request.force_length}
        sampling |= {field: value for field, value in extra.items() if field not in declared}
        sampling = {field: value for field, value in sampling.items() if value is not None}
        wanted["sampling_parameters"] = msgspec.json.encode(sampling).decode()
    named = {_declared_name(field, declared): value for field, value in {**wanted, **extra}.items()}
    return {
        name: _elements(name, value, declared[name])
        for name, value in named.items()
        if name and value is not None
    }


def _declared_name(field: str, declared: Mapping[str, str]) -> str | None:
    return next((name for name in (field, _OTHER_NAMES.get(field)) if name in declared), None)


def _elements(name: str, value: Any, data_type: str) -> list[Any]:
    kind: Any = {"STRING": str, "BOOL": bool}.get(data_type, int if "INT" in data_type else float)
    try:
        elements: list[Any] = msgspec.convert(value if type(value) is list else [value], list[kind])
    except msgspec.ValidationError:
        raise UserError(f"extra has {name} with a value that is not {data_type}") from None
    return elements
