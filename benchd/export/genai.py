"""Span attributes and histograms, named as in OpenTelemetry's GenAI conventions, version 1.41."""

from typing import Any, NamedTuple

import msgspec

from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.config.url import parse_url
from benchd.core.clock import Clock
from benchd.core.events import ConversationEnded
from benchd.core.record import Detail, Outcome, Record
from benchd.core.request import Message, Request
from benchd.core.signals import DURATION, SIGNALS, TTFT
from benchd.export.families import Buckets, Family, Point
from benchd.export.probe_metrics import GAP_BOUNDS

SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.1"

_DURATION = "gen_ai.client.operation.duration"
_FIRST_CHUNK = "gen_ai.client.operation.time_to_first_chunk"
_CHUNK_GAP = "gen_ai.client.operation.time_per_output_chunk"
_TOKENS = "gen_ai.client.token.usage"
_HISTOGRAMS = {
    _DURATION: ("Seconds from sending a request to the end of its reply.", "s", DURATION.buckets),
    _FIRST_CHUNK: (
        "Seconds from sending a request to its first chunk, even an empty one.",
        "s",
        TTFT.buckets,
    ),
    _CHUNK_GAP: ("Seconds between consecutive chunks of output.", "s", GAP_BOUNDS),
    _TOKENS: ("Input or output tokens per request.", "{token}", tuple(4.0**n for n in range(14))),
}
_SAMPLING_FIELDS = {
    **dict.fromkeys(("temperature", "top_p", "top_k"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), float),
    "seed": int,
}
# The span's own length already gives the duration.
_SPAN_SIGNALS = [signal for signal in SIGNALS.values() if signal is not DURATION]

_Attribute = tuple[str, str]


class _Series(NamedTuple):
    name: str
    attributes: dict[str, Any]
    buckets: Buckets
    start_time: float


class GenAi:
    """The span attributes and GenAI histograms of one probe."""

    def __init__(self, target: TargetConfig, probe: ProbeConfig, clock: Clock) -> None:
        address, _ = parse_url(target.url)
        self._clock = clock
        self._extra, self._api_name = probe.extra, probe.api
        self._probe_attributes: dict[str, Any] = {
            "server.address": address.host,
            "server.port": address.port,
            "benchd.target": target.name,
            "benchd.probe": probe.name,
            **({"benchd.group": target.group} if target.group else {}),
            **{f"benchd.label.{name}": value for name, value in target.labels.items()},
        }
        self._api: tuple[str, str] | None = None  # the backend and the operation
        self._server_model: str | None = None
        self._series: dict[tuple[str, str, _Attribute | None], _Series] = {}

    def add(self, record: Record) -> None:
        detail = record.detail
        if detail is None or record.outcome is Outcome.CANCELLED:
            return
        self._drop_outdated_series(record, detail)
        if record.outcome.failed:
            error = ("error.type", str(record.outcome))
            self._histogram(_DURATION, detail, error).add(detail.ended_after)
            return
        self._histogram(_DURATION, detail).add(record.duration_seconds)
        if record.inputs is None:
            self._histogram(_FIRST_CHUNK, detail).add(detail.first_chunk_seconds)
            self._histogram(_CHUNK_GAP, detail).add_all(detail.chunk_gaps, detail.gap_weight)
        for kind, tokens in _usage(record).items():
            self._histogram(_TOKENS, detail, ("gen_ai.token.type", kind)).add(tokens)

    def families(self) -> list[Family]:
        families = []
        for series in self._series.values():
            help_text, unit, _ = _HISTOGRAMS[series.name]
            point = Point(series.attributes, series.buckets.snapshot(), series.start_time)
            families.append(Family(series.name, "histogram", help_text, [point], unit))
        return families

    def span_attributes(self, record: Record, with_prompt: bool) -> dict[str, Any]:
        detail = record.detail
        assert detail is not None
        attributes = self._common_attributes(detail) | {
            "gen_ai.conversation.id": record.session,
            "benchd.turn": record.turn,
            "benchd.inputs": record.inputs,
            "benchd.incomplete": record.incomplete or None,
            # Chat Completions, Responses and Messages all have the operation name `chat`.
            "benchd.api": self._api_name,
            "openai.api.type": "responses" if self._api_name == "responses" else None,
            "gen_ai.request.stop_sequences": _stop_sequences(self._extra.get("stop")),
            "gen_ai.response.id": detail.response_id or None,
            "gen_ai.response.finish_reasons": record.finish_reason and [record.finish_reason],
            "gen_ai.response.time_to_first_chunk": detail.first_chunk_seconds,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "error.type": str(record.outcome) if record.outcome.failed else None,
            "benchd.outcome": str(record.outcome),
            "benchd.lag_seconds": record.lag_seconds,
            "benchd.late": record.late,
        }
        if record.inputs is None:
            attributes["gen_ai.request.stream"] = record.stream
            attributes["gen_ai.request.max_tokens"] = detail.request.output_tokens
        elif isinstance(encoding := self._extra.get("encoding_format"), str):
            attributes["gen_ai.request.encoding_formats"] = [encoding]
        for signal in _SPAN_SIGNALS:
            # Not `signal.read`: a span also shows what a failed request had measured so far.
            attributes[f"benchd.{signal.field}"] = getattr(record, signal.field)
        attributes |= {f"gen_ai.usage.{kind}_tokens": n for kind, n in _usage(record).items()}
        for field, kind in _SAMPLING_FIELDS.items():
            if isinstance(value := self._extra.get(field), int | float) and abs(value) < 2**63:
                attributes[f"gen_ai.request.{field}"] = kind(value)
        if with_prompt:
            attributes["gen_ai.input.messages"] = _messages(detail.request)
        return {name: value for name, value in attributes.items() if value is not None}

    def conversation_attributes(self, ended: ConversationEnded) -> dict[str, Any]:
        """Without an operation name, so that no backend counts it as one more call of a model."""
        return self._probe_attributes | {
            "gen_ai.conversation.id": ended.session,
            "benchd.turns": ended.turns,
            "benchd.ending": ended.ending,
        }

    def _common_attributes(self, detail: Detail) -> dict[str, Any]:
        return self._probe_attributes | {
            "gen_ai.operation.name": detail.operation,
            "gen_ai.provider.name": detail.backend,
            "gen_ai.request.model": detail.model,
        }

    def _drop_outdated_series(self, record: Record, detail: Detail) -> None:
        """Otherwise each new backend or model of the server would add series for ever."""
        api = detail.backend, detail.operation
        if api != self._api:
            self._api = api
            self._series = {}
        # A record names a model only if the probe chose it, and then the server has not changed.
        if record.model is None and detail.model != self._server_model:
            if self._server_model is not None:
                self._series = {}
            self._server_model = detail.model

    def _histogram(self, name: str, detail: Detail, attribute: _Attribute | None = None) -> Buckets:
        key = name, detail.model, attribute
        if key not in self._series:
            attributes = self._common_attributes(detail)
            if attribute:
                attributes.update([attribute])
            _, _, bounds = _HISTOGRAMS[name]
            self._series[key] = _Series(name, attributes, Buckets(bounds), self._clock.wall())
        return self._series[key].buckets


def _messages(request: Request) -> str:
    messages = [*request.messages, *(Message("user", each) for each in request.more_prompts)]
    return msgspec.json.encode([{"role": m.role, "parts": _parts(m)} for m in messages]).decode()


def _parts(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [
            {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}
        ]
    text = [{"type": "text", "content": message.content}] if message.content else []
    return text + [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]


def _stop_sequences(stop: object) -> list[str] | None:
    if not stop:
        return None
    sequences = stop if isinstance(stop, list) else [stop]
    return [str(sequence) for sequence in sequences]


def _usage(record: Record) -> dict[str, int]:
    """The conventions ask for real token counts or none, so a count of chunks is left out."""
    counted = record.token_source != "chunks" and record.inputs is None
    usage = {"input": record.input_tokens, "output": record.output_tokens if counted else None}
    return {kind: tokens for kind, tokens in usage.items() if tokens is not None}
