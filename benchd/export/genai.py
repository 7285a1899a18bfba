"""Records in the names of OpenTelemetry's GenAI conventions, version 1.41."""

from collections.abc import Iterator
from typing import Any

import msgspec

from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.config.url import parse_url
from benchd.core.record import Outcome, Record
from benchd.core.signals import DURATION, TTFT
from benchd.export.families import Buckets, Family
from benchd.export.metrics import GAP_BOUNDS

SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.1"

_DURATION = "gen_ai.client.operation.duration"
_FIRST_CHUNK = "gen_ai.client.operation.time_to_first_chunk"
_CHUNK_GAP = "gen_ai.client.operation.time_per_output_chunk"
_TOKENS = "gen_ai.client.token.usage"
_HISTOGRAMS = {
    _DURATION: ("GenAI operation duration.", "s", DURATION.buckets),
    _FIRST_CHUNK: ("Time to the first chunk of any kind.", "s", TTFT.buckets),
    _CHUNK_GAP: ("Time between chunks of output.", "s", GAP_BOUNDS),
    _TOKENS: ("Input and output tokens used.", "{token}", tuple(4.0**n for n in range(14))),
}
_SAMPLING_FIELDS = {
    **dict.fromkeys(("temperature", "top_p", "top_k"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), float),
    "seed": int,
}


class GenAi:
    """The attributes and histograms of one probe."""

    def __init__(self, target: TargetConfig, probe: ProbeConfig) -> None:
        address, _ = parse_url(target.url)
        self._extra = probe.extra
        self._place: dict[str, Any] = {
            "server.address": address.host,
            "server.port": address.port,
            "benchd.target": target.name,
            "benchd.probe": probe.name,
            **({"benchd.group": target.group} if target.group else {}),
            **{f"benchd.label.{name}": value for name, value in target.labels.items()},
        }
        self._identity: dict[str, Any] = {}
        self._histograms: dict[tuple[str, tuple[tuple[str, str], ...]], Buckets] = {}

    def add(self, record: Record) -> None:
        detail = record.detail
        if detail is None or record.outcome is Outcome.CANCELLED:
            return
        identity = self._identify(record)
        if identity != self._identity and record.model is None:
            self._histograms = {}  # a new model starts new series
        self._identity = identity
        error = [("error.type", str(record.outcome))] if record.outcome.failed else []
        self._histogram(_DURATION, *error).add(
            detail.ended_after if error else record.duration_seconds
        )
        if error:
            return
        self._histogram(_FIRST_CHUNK).add(detail.first_chunk_seconds)
        self._histogram(_CHUNK_GAP).add_all(detail.chunk_gaps)
        for kind, tokens in _usage(record).items():
            self._histogram(_TOKENS, ("gen_ai.token.type", kind)).add(tokens)

    def families(self) -> Iterator[Family]:
        for (name, more), buckets in list(self._histograms.items()):
            about, unit, _ = _HISTOGRAMS[name]
            yield Family(name, "histogram", about, [(self._identity | dict(more), buckets)], unit)

    def span_attributes(self, record: Record, with_prompt: bool) -> dict[str, Any]:
        detail = record.detail
        assert detail is not None
        stop = self._extra.get("stop")
        attributes = self._identify(record) | {
            "gen_ai.request.stream": record.stream,
            "gen_ai.request.max_tokens": detail.request.output_tokens,
            "gen_ai.request.stop_sequences": stop
            and [str(word) for word in (stop if isinstance(stop, list) else [stop])],
            "gen_ai.response.id": detail.response_id or None,
            "gen_ai.response.finish_reasons": record.finish_reason and [record.finish_reason],
            "gen_ai.response.time_to_first_chunk": detail.first_chunk_seconds,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "error.type": str(record.outcome) if record.outcome.failed else None,
            "benchd.outcome": str(record.outcome),
            "benchd.ttft_seconds": record.ttft_seconds,
            "benchd.tpot_seconds": record.tpot_seconds,
            "benchd.lag_seconds": record.lag_seconds,
            "benchd.late": record.late,
        }
        attributes |= {f"gen_ai.usage.{kind}_tokens": n for kind, n in _usage(record).items()}
        for field, kind in _SAMPLING_FIELDS.items():
            if isinstance(value := self._extra.get(field), int | float) and abs(value) < 2**63:
                attributes[f"gen_ai.request.{field}"] = kind(value)
        if with_prompt:
            message = {
                "role": "user",
                "parts": [{"type": "text", "content": detail.request.text}],
            }
            attributes["gen_ai.input.messages"] = msgspec.json.encode([message]).decode()
        return {name: value for name, value in attributes.items() if value is not None}

    def _identify(self, record: Record) -> dict[str, Any]:
        assert record.detail is not None
        return self._place | {
            "gen_ai.operation.name": record.detail.operation,
            "gen_ai.provider.name": record.detail.backend,
            "gen_ai.request.model": record.detail.model,
        }

    def _histogram(self, name: str, *attributes: tuple[str, str]) -> Buckets:
        attributes += (("gen_ai.request.model", self._identity["gen_ai.request.model"]),)
        if (name, attributes) not in self._histograms:
            self._histograms[name, attributes] = Buckets(_HISTOGRAMS[name][2])
        return self._histograms[name, attributes]


def _usage(record: Record) -> dict[str, int]:
    """The conventions ask for real token counts or none, so a count of chunks is left out."""
    counted = record.token_source != "chunks"
    usage = {"input": record.input_tokens, "output": record.output_tokens if counted else None}
    return {kind: tokens for kind, tokens in usage.items() if tokens is not None}
