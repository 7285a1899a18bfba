"""Triton's text models over HTTP, and the decoding that gRPC shares."""

import functools
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Dialect, Server
from benchd.backends.error_messages import error_text, stream_error
from benchd.backends.reply import DEFAULT_REPLY_OPTIONS, Count, Reply, ReplyOptions
from benchd.backends.triton_inputs import flat_list, inputs_for, token_ids
from benchd.backends.triton_model import ModelConfig
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.request import Request
from benchd.transport.failure import Failure, error_in_stream
from benchd.workload.tokenizer import tokenizer_of

T = TypeVar("T")


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    model = usable_model(server, probe)

    def encode(request: Request) -> bytes:
        body = {}
        for name, tensor in inputs_for(model, request, probe).items():
            if model.inputs[name].dims.count(-1) > 1:  # Triton would have to guess its shape
                raise UserError(
                    f"the input {name} has several variable dimensions, so it can be sent only "
                    "over gRPC; use a grpc:// URL"
                )
            elements = flat_list(tensor)
            body[name] = elements[0] if len(elements) == 1 else elements
        return msgspec.json.encode(body)

    # This path also serves a model that does not stream, with one event.
    path = f"/v2/models/{quote(server.model, safe='')}/generate_stream"
    new_reply = functools.partial(HttpReply, model, probe)
    return Dialect(path, "text_completion", encode, new_reply, counts_input=model.counts_input)


def usable_model(server: Server, probe: ProbeConfig) -> ModelConfig:
    """Raises UserError if the server's model cannot take the probe's requests."""
    model, grpc = server.triton_model, server.grpc
    assert model is not None
    if model.kind is None:
        raise UserError(
            f"the model {model.name} takes neither the inputs of TensorRT-LLM nor those of vLLM; "
            "set model (--model) to one that does, such as the ensemble"
        )
    if probe.stream and not model.model_transaction_policy.decoupled:
        raise UserError(
            f"the model {model.name} cannot stream; deploy it as decoupled, or set stream to false"
        )
    if probe.batch_size > 1 and not (
        grpc and model.kind == "ensemble" and probe.batch_size <= model.max_batch_size
    ):
        raise UserError(
            "batch_size needs gRPC, and an ensemble or BLS model "
            f"whose max_batch_size is {probe.batch_size} or more"
        )
    return model


class TritonResponse(Struct, gc=False):
    """The output tensors of one Triton response.

    Each has one element per beam. Over HTTP, a tensor of one element is a scalar.
    """

    text_output: str | list[str] | None = None
    output_ids: int | list[int] | None = None
    sequence_length: Count | list[Count] | None = None
    num_input_tokens: Count | list[Count] | None = None
    num_output_tokens: Count | list[Count] | None = None
    finish_reason: str | list[str] | None = None
    batch_index: int | list[int] | None = None
    sequence_index: int | list[int] | None = None
    error: Any = None


class _TextDeltas:
    """Finds the new text in each chunk of a sequence. Some models resend all the text so far."""

    def __init__(self, accumulates: bool) -> None:
        self._previous = ""
        self._accumulates, self._may_accumulate = accumulates, True

    def new_part(self, text: str) -> str:
        if not text or not self._may_accumulate:
            return text
        previous, self._previous = self._previous, text
        if text == previous:
            return "" if self._accumulates else text  # or else it is the same token again
        if previous:
            self._accumulates = self._may_accumulate = text.startswith(previous)
        return text.removeprefix(previous) if self._accumulates else text


class TritonReply(Reply):
    """The decoding that HTTP and gRPC share. Repeated text and an echoed prompt do not count."""

    always_events = True

    def __init__(
        self,
        model: ModelConfig,
        probe: ProbeConfig,
        request: Request,
        options: ReplyOptions = DEFAULT_REPLY_OPTIONS,
    ) -> None:
        super().__init__(options)
        self._accumulates = model.accumulates
        self._prompts = request.text, *request.more_prompts
        # By batch item, sequence and beam: the sequence's number in this reply, and its text.
        self._sequence_texts: dict[tuple[int, int, int], tuple[int, _TextDeltas]] = {}
        self._input_counts: dict[int, int] = {}
        self._prompt_ids = (
            token_ids(request, tokenizer_of(probe.tokenizer)) if model.kind == "token_ids" else []
        )
        self.input_tokens = len(self._prompt_ids) or None

    def response(self, at: float, response: TritonResponse) -> None:
        item, sequence = (
            next(iter(_as_list(index)), 0)
            for index in (response.batch_index, response.sequence_index)
        )
        counts = _as_list(response.num_output_tokens)
        beams: list[Any] = _as_list(response.text_output)
        if response.output_ids is not None:
            beams = self._new_ids(_as_list(response.output_ids), _as_list(response.sequence_length))
            counts = [len(beam) for beam in beams]
        tokens_so_far = (self.output_tokens or 0) + sum(counts) if counts else None
        for beam, content in enumerate(beams or [""]):
            if (key := (item, sequence, beam)) not in self._sequence_texts:
                self._sequence_texts[key] = (
                    len(self._sequence_texts),
                    _TextDeltas(self._accumulates),
                )
            number, text = self._sequence_texts[key]
            if isinstance(content, str):
                unechoed = content.removeprefix(self._prompts[item % len(self._prompts)])
                self.echoed |= len(unechoed) < len(content)
                content = text.new_part(unechoed)
            elif not number:
                self.output_ids(content)
            self.output(
                at,
                content,
                tokens_so_far if len(self._sequence_texts) == 1 == len(beams) else None,
                number,
            )
        self.output_tokens = tokens_so_far or self.output_tokens
        if tokens := _as_list(response.num_input_tokens):
            self._input_counts[item] = sum(tokens)
            self.input_tokens = sum(self._input_counts.values())
        for reason in _as_list(response.finish_reason):
            if reason == "None":  # the vLLM backend's word for "not yet"
                self.complete = False
            elif reason:
                self.finish(reason)

    def _new_ids(self, ids: list[int], lengths: list[int]) -> list[list[int]]:
        """Splits the padded `output_ids` tensor into beams, and removes an echoed prompt."""
        lengths = lengths or [len(ids)]
        width, prompt = len(ids) // len(lengths), self._prompt_ids
        beams = [
            ids[n * width : n * width + min(width, length)] for n, length in enumerate(lengths)
        ]
        if (
            prompt
            and not self.output_times
            and all(beam[: len(prompt)] == prompt for beam in beams)
        ):
            self.echoed = True
            return [beam[len(prompt) :] for beam in beams]
        return beams


_decode = msgspec.json.Decoder(TritonResponse).decode


class HttpReply(TritonReply):
    """Decodes the events of Triton's /generate_stream."""

    def event(self, at: float, data: bytes) -> None:
        response = _decode(data)
        if response.error:
            raise stream_error(response.error)
        self.complete = True  # there is no final event, so any event may be the last
        self.response(at, response)

    def refused(self) -> Failure:
        # A model's own failure, a crash included, is a 400 too, but its body is an event.
        if self.status == 400 and self.raw_body.startswith(b"data:"):
            return error_in_stream(error_text(bytes(self.raw_body)))
        return super().refused()


def _as_list(value: T | list[T] | None) -> list[T]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
