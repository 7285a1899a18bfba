"""Reads the standard OTEL_* environment variables, without importing OpenTelemetry."""

import os
from typing import Literal

from benchd.core.errors import UserError

OtlpSignal = Literal["TRACES", "METRICS"]


def protocol(signal: OtlpSignal) -> str | None:
    """`grpc` or `http/protobuf`, or None if the signal is off."""
    endpoint = _for_signal(signal, "ENDPOINT")
    exporters = (setting(f"OTEL_{signal}_EXPORTER") or "otlp").lower()
    if not endpoint or is_true("OTEL_SDK_DISABLED") or "otlp" not in exporters:
        return None
    default = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf"
    chosen = _for_signal(signal, "PROTOCOL").lower() or default
    if chosen not in ("grpc", "http/protobuf"):
        raise UserError("OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf")
    if chosen != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise UserError("OTEL_EXPORTER_OTLP_ENDPOINT must start with http:// or https://")
    return chosen


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_true(name: str) -> bool:
    return setting(name).lower() == "true"


def whole_number(name: str, default: int) -> int:
    text = setting(name) or str(default)
    if not (text.isdecimal() and int(text) > 0):
        raise UserError(f"{name} must be a whole number above 0")
    return int(text)


def _for_signal(signal: OtlpSignal, name: str) -> str:
    return setting(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or setting(f"OTEL_EXPORTER_OTLP_{name}")
