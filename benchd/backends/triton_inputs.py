"""The tensors of one request, typed and shaped by the model's configuration."""

import base64
import functools
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from benchd.backends.triton_model import ModelConfig, Tensor
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.files import open_file
from benchd.core.request import Request
from benchd.workload.tokenizer import Tokenizer, tokenizer_of

MAX_ARRAY_BYTES = 1 << 30
# benchd's and OpenAI's names, and what releases and kinds of model call the same input.
_INPUT_ALIASES = {
    "max_tokens": ("request_output_len",),
    "stream": ("streaming",),
    "exclude_input_in_output": ("sampling_param_exclude_input_from_output",),
    "min_tokens": ("min_length",),
    "min_length": ("min_tokens",),
    "seed": ("random_seed",),
    "random_seed": ("seed",),
    "stop": ("stop_words", "stop_words_list", "sampling_param_stop"),
    "top_k": ("runtime_top_k",),
    "top_p": ("runtime_top_p",),
    "length_penalty": ("len_penalty",),
    "n": ("num_return_sequences",),
}
# The vLLM backend parses each of these sampling parameters from a string of JSON.
_NESTED_JSON_FIELDS = ("structured_outputs", "guided_decoding")
_ASKED_OUTPUTS = ("num_input_tokens", "num_output_tokens", "finish_reason")
_NUMPY_TYPES = {
    "BOOL": "?",
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
}


class Input(NamedTuple):
    """One input tensor of a request."""

    datatype: str  # as on the wire
    shape: list[int]  # without the batch dimension
    elements: list[Any] | bytes  # flat, or already packed


def inputs_for(model: ModelConfig, request: Request, probe: ProbeConfig) -> dict[str, Input]:
    """Only declared inputs are sent: over HTTP, Triton would silently ignore the others."""
    declared, tokenizer = model.inputs, tokenizer_of(probe.tokenizer)
    extra = {**request.extra, **probe.extra, **_adapter(model, request), **_images(model, request)}
    defaults: dict[str, Any] = {
        **_prompt(model, request, tokenizer),
        "stream": probe.stream,
        "exclude_input_in_output": True,
        **{f"return_{output}": True for output in _ASKED_OUTPUTS},
    }
    if model.kind == "vllm":
        sampling: dict[str, Any] = {
            "max_tokens": request.output_tokens,
            "ignore_eos": request.force_length,
        }
        sampling |= {field: value for field, value in extra.items() if field not in declared}
        for field in _NESTED_JSON_FIELDS:
            if isinstance(sampling.get(field), dict):
                sampling[field] = msgspec.json.encode(sampling[field]).decode()
        defaults["sampling_parameters"] = msgspec.json.encode(
            {k: v for k, v in sampling.items() if v is not None}
        ).decode()
    else:
        defaults["max_tokens"] = request.output_tokens
        if request.force_length and not {"stop", "stop_words"} & extra.keys():
            defaults["min_tokens"] = request.output_tokens
        if unknown := [field for field in extra if not _declared_name(field, declared)]:
            raise UserError(
                f"{unknown[0]} is set, but {model.name} takes only {', '.join(declared)}"
            )
    named = {
        _declared_name(field, declared): value for field, value in {**defaults, **extra}.items()
    }
    stop_words = named.get("stop_words_list")
    stop_words = [stop_words] if isinstance(stop_words, str) else stop_words
    if isinstance(stop_words, list) and all(isinstance(word, str) for word in stop_words):
        named["stop_words_list"] = _word_list(stop_words, tokenizer) if any(stop_words) else None
    inputs = {
        name: _input(declared[name], value)
        for name, value in named.items()
        if name and value is not None
    }
    if missing := [
        name for name, tensor in declared.items() if not (tensor.optional or name in inputs)
    ]:
        raise UserError(f"the model {model.name} requires {missing[0]}; set it in extra")
    return inputs


def token_ids(request: Request, tokenizer: Tokenizer | None) -> list[int]:
    if request.token_ids:
        return list(request.token_ids)
    if tokenizer is None:
        raise UserError("this model takes token IDs; set tokenizer (--tokenizer)")
    return tokenizer.encode(request.text, special=True)


def _prompt(model: ModelConfig, request: Request, tokenizer: Tokenizer | None) -> dict[str, Any]:
    if model.kind == "token_ids":
        ids = token_ids(request, tokenizer)
        return {"input_ids": ids, "input_lengths": len(ids)}
    if request.token_ids:
        raise UserError(f"the dataset has token IDs, but {model.name} takes text")
    return {"text_input": request.text}


def _adapter(model: ModelConfig, request: Request) -> dict[str, Any]:
    if request.model in (None, model.name):
        return {}
    if model.kind == "vllm":
        return {"lora_name": request.model}
    if not str(request.model).isdecimal():
        raise UserError(f"each entry of models must be {model.name} or a numeric LoRA task ID")
    return {"lora_task_id": int(str(request.model))}


def _images(model: ModelConfig, request: Request) -> dict[str, Any]:
    if not request.attachments:
        return {}
    encoded = [base64.b64encode(each.data).decode() for each in request.attachments]
    if all(each.media_type.startswith("image") for each in request.attachments):
        if "image" in model.inputs:
            return {"image": encoded}
        if "image_url_input" in model.inputs:  # only this prefix is decoded, whatever follows it
            return {"image_url_input": [f"data:image/jpeg;base64,{each}" for each in encoded]}
    raise UserError(f"the model {model.name} declares no input for these images or audio")


def _declared_name(field: str, declared: Mapping[str, Tensor]) -> str | None:
    """The name under which the model declares this field, or None if it has no such input."""
    # An engine's own `stop` is a flag that cancels a request, not its stop words.
    names = [] if field == "stop" else [field]
    names += [*_INPUT_ALIASES.get(field, ()), f"sampling_param_{field}"]
    return next((name for name in names if name in declared), None)


def _word_list(words: list[str], tokenizer: Tokenizer | None) -> list[list[int]]:
    """TensorRT-LLM's format: a row of all the token IDs, and a row of each word's end offset."""
    if tokenizer is None:
        raise UserError("this model takes stop words as token IDs; set tokenizer (--tokenizer)")
    each = [tokenizer.encode(word) for word in words]
    ids, ends = list(itertools.chain(*each)), list(itertools.accumulate(map(len, each)))
    return [ids, ends + [-1] * (len(ids) - len(ends))]


def _input(tensor: Tensor, value: Any) -> Input:
    datatype = tensor.data_type.removeprefix("TYPE_").replace("STRING", "BYTES")
    if isinstance(value, dict) and value.keys() == {"npy"}:
        tensor_input = _from_file(value["npy"], datatype)
    elif isinstance(value, dict) and "raw" in value:
        tensor_input = Input(
            datatype, value["shape"] or [abs(n) for n in tensor.dims], value["raw"]
        )
    else:
        tensor_input = _from_values(tensor.name, value, datatype)
    # A scalar or a flat list also fits a tensor whose other dimensions are 1.
    shape = [1] * (len(tensor.dims) - len(tensor_input.shape)) + tensor_input.shape
    if len(shape) != len(tensor.dims) or any(
        declared not in (-1, n) for declared, n in zip(tensor.dims, shape, strict=True)
    ):
        raise UserError(
            f"the input {tensor.name} has the shape {tensor_input.shape}, "
            f"but the model takes {list(tensor.dims)}"
        )
    return tensor_input._replace(shape=shape)


def _from_values(name: str, value: Any, datatype: str) -> Input:
    kind: Any = {"BYTES": str, "BOOL": bool}.get(datatype, int if "INT" in datatype else float)
    shape, elements = [], [value]
    if isinstance(value, dict) and "elements" in value:
        shape, elements = value["shape"], value["elements"]
    elif isinstance(value, dict) and kind is str:  # such as a schema for guided decoding
        elements = [msgspec.json.encode(value).decode()]
    while elements and all(type(each) is list for each in elements):
        shape, elements = [*shape, len(elements[0])], list(itertools.chain(*elements))
    try:
        if math.prod(shape) == len(elements):
            return Input(datatype, shape or [1], msgspec.convert(elements, list[kind]))
    except msgspec.ValidationError:
        pass
    raise UserError(
        f"the input {name} has a value that is not {datatype}, or rows of different lengths"
    )


@functools.lru_cache(maxsize=64)
def _from_file(path: str, datatype: str) -> Input:
    import numpy

    try:
        open_file(Path(path), again=True).close()
        # Memory-mapped, because a header can claim any size and a read would allocate that much.
        array = numpy.load(path, mmap_mode="r", allow_pickle=False)
        if array.nbytes > MAX_ARRAY_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_ARRAY_BYTES >> 20} MiB")
        typed = array.astype(_NUMPY_TYPES[datatype])
        if typed.dtype.kind != "f" and not numpy.array_equal(array, typed):
            raise ValueError
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, AttributeError, EOFError, TypeError):
        raise UserError(f"{path} is not a .npy array whose values fit {datatype}") from None
    return Input(datatype, list(typed.shape) or [1], typed.tobytes())


def flat_list(tensor_input: Input) -> list[Any]:
    if isinstance(tensor_input.elements, list):
        return tensor_input.elements
    import numpy

    try:
        return list(
            numpy.frombuffer(tensor_input.elements, _NUMPY_TYPES[tensor_input.datatype]).tolist()
        )
    except (KeyError, ValueError):
        raise UserError(
            f"a packed {tensor_input.datatype} tensor can be sent only over gRPC; use a grpc:// URL"
        ) from None
