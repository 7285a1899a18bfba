"""Hands the record stream to every output that is switched on."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.events import Emit, Entry
from benchd.core.request import Trace
from benchd.core.tasks import in_thread
from benchd.export import otlp_settings
from benchd.export.jsonl import RecordFile
from benchd.export.metrics import Metrics

FLUSH_TIMEOUT = 4.0

log = logging.getLogger(__name__)


class Outputs:
    def __init__(self, records: Path | None, append: bool, limit: int | None = None) -> None:
        self.metrics = Metrics()
        self._readers: list[Emit] = [self.metrics.add]
        self._otlp = self._file = None
        protocols = otlp_settings.protocol("TRACES"), otlp_settings.protocol("METRICS")
        if any(protocols):
            from benchd.export.otlp import Otlp

            self._otlp = Otlp(self.metrics, *protocols)
            self._readers.append(self._otlp.add)
        if records:
            self._file = RecordFile(records, append, limit)
            self._readers.append(self._file.add)
            self.metrics.dropped["records"] = self._file.dropped

    @property
    def problem(self) -> str | None:
        return self._file.problem if self._file else None

    def add_probe(
        self, target: TargetConfig, probe: ProbeConfig, in_flight: Callable[[], int]
    ) -> None:
        """Starts the probe's series."""
        self.metrics.add_probe(target, probe.name, in_flight)
        if self._otlp:
            self._otlp.add_probe(target, probe)

    def new_sampler(self) -> Callable[[], Trace | None] | None:
        """For one probe: decides which of its requests are traced. None if tracing is off."""
        return self._otlp.new_sampler() if self._otlp else None

    def emit(self, entry: Entry) -> None:
        for read in self._readers:
            read(entry)

    async def close(self, flush_otlp: bool = True) -> None:
        closing = [self._otlp.close()] if self._otlp and flush_otlp else []
        writing = [in_thread(self._file.close)] if self._file else []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_TIMEOUT):
                await asyncio.gather(*closing, *writing)
            return
        log.warning("gave up on flushing the exports after %g s", FLUSH_TIMEOUT)
