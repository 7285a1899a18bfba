"""A Triton model's configuration, and which kind of text model it declares."""

from typing import Literal

from msgspec import Struct

Kind = Literal["llm_api", "token_ids", "ensemble", "vllm"]
# Two generations of TensorRT-LLM name a model tensorrt_llm, so only its inputs tell its kind.
_KINDS: dict[Kind, set[str]] = {
    "llm_api": {"text_input", "sampling_param_max_tokens"},
    "token_ids": {"input_ids", "request_output_len"},
    "ensemble": {"text_input", "max_tokens"},
    "vllm": {"text_input", "sampling_parameters"},
}


class Tensor(Struct, frozen=True):
    """An input or output that a model declares. A dimension of -1 is variable."""

    name: str
    data_type: str = ""
    dims: tuple[int, ...] = (1,)
    optional: bool = False


class _Policy(Struct, frozen=True):
    decoupled: bool = False


class _Parameter(Struct, frozen=True):
    string_value: str = ""


class ModelConfig(Struct, frozen=True):
    """The parts of a Triton model's configuration that benchd needs."""

    name: str = ""
    max_batch_size: int = 0
    input: tuple[Tensor, ...] = ()
    output: tuple[Tensor, ...] = ()
    parameters: dict[str, _Parameter] = {}
    model_transaction_policy: _Policy = _Policy()

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.input}

    @property
    def kind(self) -> Kind | None:
        return next((kind for kind, needed in _KINDS.items() if needed <= self.inputs.keys()), None)

    @property
    def counts_input(self) -> bool:
        """Whether the model can report the number of tokens in the prompt."""
        return "return_num_input_tokens" in self.inputs

    @property
    def accumulates(self) -> bool:
        """Whether each chunk holds the whole text so far."""
        setting = self.parameters.get("accumulate_tokens", _Parameter()).string_value
        return setting.lower() in ("true", "yes", "1", "t") or self.kind == "llm_api"
