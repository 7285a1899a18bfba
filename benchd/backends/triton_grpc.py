"""Triton's gRPC messages, built and read with tritonclient's stubs."""

import functools
import struct
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from benchd.backends.dialect import Dialect, Server
from benchd.backends.triton import TritonReply, TritonResponse, usable_model
from benchd.backends.triton_inputs import Input, inputs_for
from benchd.backends.triton_model import ModelConfig
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.transport.failure import Failure, error_in_stream
from benchd.transport.grpc import GrpcClient

SERVICE = "/inference.GRPCInferenceService/"
_STRUCT_FORMATS = {
    "BOOL": "?",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
}
_READ_OUTPUTS = set(TritonResponse.__struct_fields__)


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    model = usable_model(server, probe)
    outputs = [tensor.name for tensor in model.output if tensor.name in _READ_OUTPUTS]

    def encode(request: Request) -> bytes:
        message = service_pb2.ModelInferRequest(model_name=server.model)
        # Otherwise Triton drops a final response that has no outputs, and the end is never seen.
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        items = 1 + len(request.more_prompts)
        for tensor, tensor_input in inputs_for(model, request, probe).items():
            shape = [items, *tensor_input.shape] if model.max_batch_size else tensor_input.shape
            message.inputs.add(name=tensor, datatype=tensor_input.datatype, shape=shape)
            if tensor == "text_input":
                packed = _pack(
                    tensor, tensor_input._replace(elements=[request.text, *request.more_prompts])
                )
            else:
                packed = _pack(tensor, tensor_input) * items
            message.raw_input_contents.append(packed)
        for output in outputs:
            message.outputs.add(name=output)
        return bytes(message.SerializeToString())

    return Dialect(
        SERVICE + "ModelStreamInfer",
        "text_completion",
        encode,
        functools.partial(GrpcReply, model, probe),
        headers={"triton_grpc_error": "true"},  # errors then come with a status
        counts_input=model.counts_input,
    )


def _pack(tensor: str, tensor_input: Input) -> bytes:
    datatype, _, elements = tensor_input
    if isinstance(elements, bytes):
        return elements
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(data)) + data for data in map(str.encode, elements))
    try:
        return struct.pack(f"<{len(elements)}{_STRUCT_FORMATS[datatype]}", *elements)
    except (KeyError, OverflowError, struct.error):
        raise UserError(f"the input {tensor} has a value that does not fit {datatype}") from None


def _unpack(data: bytes, datatype: str) -> list[Any]:
    """A BYTES tensor is a series of strings, each after its length in four little-endian bytes."""
    if datatype != "BYTES":
        return [value for (value,) in struct.iter_unpack("<" + _STRUCT_FORMATS[datatype], data)]
    texts, at = [], 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        texts.append(data[at + 4 : end].decode(errors="replace"))
        at = end
    return texts


class GrpcReply(TritonReply):
    """Decodes the messages of Triton's ModelStreamInfer."""

    is_json = False

    def event(self, at: float, data: bytes) -> None:
        try:
            message = service_pb2.ModelStreamInferResponse.FromString(data)
            if message.error_message:
                raise error_in_stream(message.error_message)
            response = message.infer_response
            outputs: dict[str, Any] = {
                output.name: _unpack(raw, output.datatype)
                for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
                if output.name in _READ_OUTPUTS
            }
        except (DecodeError, KeyError, ValueError, struct.error):
            raise Failure(Outcome.BAD_STREAM, "a gRPC message is malformed") from None
        if outputs:
            self.response(at, msgspec.convert(outputs, TritonResponse))
        if response.parameters["triton_final_response"].bool_param:
            self.complete = self.done = True


class GrpcRepository:
    """What detection asks a Triton server, over gRPC."""

    def __init__(self, client: GrpcClient) -> None:
        self._client = client

    async def version(self) -> str:
        return str((await self._call("ServerMetadata")).version)

    async def ready_models(self) -> list[str]:
        return [model.name for model in (await self._call("RepositoryIndex", ready=True)).models]

    async def config(self, model: str) -> ModelConfig:
        config = (await self._call("ModelConfig", name=model)).config
        fields = MessageToDict(config, preserving_proto_field_name=True)
        return msgspec.convert(fields, ModelConfig, strict=False)  # as it reads over HTTP

    async def _call(self, method: str, **fields: Any) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        reply = await self._client.call(SERVICE + method, request.SerializeToString())
        try:
            return getattr(service_pb2, f"{method}Response").FromString(reply)
        except DecodeError:
            raise Failure(Outcome.BAD_STREAM, "a gRPC message is malformed") from None
