"""Takes a live comparison through its stages: the servers, their answers, the pairs, the parts."""

import asyncio
import contextlib
import math
from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.run_length import RunLength
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.signals import TPOT, judged_signals
from benchd.core.tasks import in_thread, run_until
from benchd.core.units import format_span
from benchd.experiment.bench import PROGRESS_EVERY
from benchd.experiment.paired.answers import check_answers
from benchd.experiment.paired.parts import RequestSize, sample_parts
from benchd.experiment.paired.round_plan import RoundPlan, round_plans
from benchd.experiment.paired.rounds import PairSender
from benchd.experiment.paired.side import Side
from benchd.experiment.progress import Observer, Progress
from benchd.experiment.sweep import REAL_ENVIRONMENT, Environment, open_source
from benchd.load.schedule import CATCH_UP_LIMIT, next_start
from benchd.results.comparison import ComparedServer, Comparison
from benchd.results.live_comparison import Findings, conclude
from benchd.results.paired.answers import Answers
from benchd.results.paired.judgement import DOWN_AFTER, Judgement, judge
from benchd.results.paired.pairs import SIDE_NAMES, Both, Pairs
from benchd.results.paired.parts import (
    LEAST_SAMPLES,
    Part,
    PartTimes,
    changed_parts,
    may_have_changed,
)
from benchd.transport.failure import OutOfResources
from benchd.workload.source import RequestSource

# The shares of the duration that these may take. Answers that are part of the gate may take all.
ANSWERS_SHARE, PARTS_SHARE = 0.3, 0.15
PART_SAMPLES = 9
LOOK_GROWTH = 1.02  # judging takes longer as the pairs grow, so it is done ever more rarely
MOST_PAIRS_ON_LOOP = 500
LEAST_REQUEST_SECONDS = 0.001


class Gate(NamedTuple):
    """What a live comparison may take, and what it demands."""

    length: RunLength
    tolerance: float
    same_answers: bool = False


async def compare_live(
    targets: tuple[TargetConfig, TargetConfig],
    gate: Gate,
    observer: Observer | None = None,
    stop: asyncio.Event | None = None,
    environment: Environment = REAL_ENVIRONMENT,
) -> Comparison:
    if gate.length.duration and gate.length.warmup >= gate.length.duration:
        raise UserError("--warmup must be shorter than --duration, which includes it")
    source, stalls = await open_source(targets[0].probes[0]), environment.new_stall_monitor()
    async with contextlib.AsyncExitStack() as stack:
        sides = []
        for name, config in zip(SIDE_NAMES, targets, strict=True):
            target = environment.new_target(_with_api_of(source, targets[0], config))
            stack.push_async_callback(target.close)
            sides.append(Side(name, target, stalls))
        stop = stop or asyncio.Event()
        if gate.length.wait:
            await run_until(stop, _wait_for(sides, gate.length.wait, observer))
        comparison = _LiveComparison(Both(*sides), source, gate, observer, environment)
        try:
            return await comparison.run(stop)
        except* OutOfResources as errors:
            raise UserError(f"benchd cannot open a connection: {errors.exceptions[0]}") from None


def _with_api_of(source: RequestSource, old: TargetConfig, config: TargetConfig) -> TargetConfig:
    """A batch file names its API, which holds for each server that has none of its own."""
    [probe] = config.probes
    if probe.api or old.probes[0].api or not source.probe.api:
        return config
    return replace(config, probes=(replace(probe, api=source.probe.api),))


async def _wait_for(sides: list[Side], seconds: float, observer: Observer | None) -> None:
    if observer:
        observer.announce(f"Waiting up to {format_span(seconds)} for both servers.")
    await asyncio.gather(*(side.wait_until_ready(seconds) for side in sides))


class _LiveComparison:
    def __init__(
        self,
        sides: Both[Side],
        source: RequestSource,
        gate: Gate,
        observer: Observer | None,
        environment: Environment,
    ) -> None:
        assert gate.length.duration is not None
        self._sides, self._source, self._gate, self._observer = sides, source, gate, observer
        self._rng, self._clock = environment.new_rng(), sides.old.target.clock
        self._began, self._duration = self._clock.monotonic(), gate.length.duration
        probe = source.probe
        self._signals = judged_signals(probe.stream, probe.output_tokens, probe.converses)
        self._stage = "connecting"
        self._problems: dict[str, str] = {}
        self._awaited: str | None = None  # the server that is being prepared
        self._answers = Answers(result="not judged", reason="the comparison ended before them")
        self._pairs = Pairs(CATCH_UP_LIMIT)
        self._pair_seconds = 0.0
        self._sender: PairSender | None = None
        self._judgement: Judgement | None = None
        self._part_samples: list[Both[PartTimes]] = []

    @property
    def _elapsed(self) -> float:
        return self._clock.monotonic() - self._began

    async def run(self, stop: asyncio.Event) -> Comparison:
        reporting = asyncio.ensure_future(self._report_progress())
        try:
            finished = await run_until(stop, self._run_within_duration())
        finally:
            reporting.cancel()
        if self._pairs.count:
            self._judgement = await self._judge()
        findings = Findings(
            servers=Both(*map(_described, self._sides)),
            problems=Both(*map(self._problems.get, SIDE_NAMES)),
            answers=self._answers,
            pairs=self._pairs,
            judgement=self._judgement,
            parts=self._parts(),
            pair_seconds=self._pair_seconds,
            elapsed_seconds=self._elapsed,
            interrupted=not finished,
            reached_requests=self._pairs.items == self._gate.length.requests,
            unanswered=self._sender.unanswered() if self._sender else None,
            notes=[*self._caveats(), *self._source.notes],
        )
        return conclude(findings, self._gate.tolerance, self._gate.same_answers)

    async def _run_within_duration(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._duration):
                await self._run_stages()

    async def _run_stages(self) -> None:
        if not await self._prepare():
            return
        self._sender = sender = PairSender(self._sides, self._source, self._rng)
        same_answers = self._gate.same_answers
        if self._observer:
            self._observer.announce(
                f"Comparing for up to {format_span(self._duration)}, or until the answer is known."
            )
        self._stage = "comparing answers"
        allowed = self._duration * (1 - PARTS_SHARE if same_answers else ANSWERS_SHARE)
        self._answers = await check_answers(self._sides, allowed)
        if same_answers and self._answers.result == "different":
            return
        await self._send_pairs(sender)
        if self._has_a_change_to_explain():
            self._stage = "finding what changed"
            for _ in range(PART_SAMPLES):
                if sample := await sample_parts(self._sides, self._typical_size(), self._rng):
                    self._part_samples.append(sample)
                elif not self._part_samples:
                    return

    async def _prepare(self) -> bool:
        for side in self._sides:
            self._awaited = side.name
            if failure := await side.prepare():
                problem = side.target.endpoint.printable(failure.message)
                self._problems[side.name] = "; ".join(filter(None, [problem, side.wait_note]))
        self._awaited = None
        # Both must be asked for the same, so what one refuses is not asked of either.
        if not all(side.calibration.force_length for side in self._sides):
            for side in self._sides:
                side.stop_forcing_length()
        least_tokens = max(side.calibration.adaptation.least_tokens for side in self._sides)
        for side in self._sides:
            side.ask_for_at_least(least_tokens)
        return not self._problems

    async def _send_pairs(self, sender: PairSender) -> None:
        self._stage = "warming up"
        source, length = self._source, self._gate.length
        first = await sender.send(RoundPlan([source.first], [0.0], 1, 0.0))
        request_seconds = max(first.old.seconds, LEAST_REQUEST_SECONDS)
        plans = round_plans(source, request_seconds, self._duration, self._rng)
        warm_at = self._elapsed + length.warmup
        reserved = min(PARTS_SHARE * self._duration, 4 * PART_SAMPLES * request_seconds + 2)
        next_look, failures = 1, 0
        while True:
            started = self._elapsed
            is_warm = started >= warm_at
            self._stage = "comparing" if is_warm else "warming up"
            plan = await in_thread(lambda: next(plans)) if source.dataset else next(plans)
            left = length.requests - self._pairs.items if is_warm and length.requests else math.inf
            rounds = await sender.send(plan, left)
            if is_warm:
                self._pairs.add(rounds)
                if self._pairs.count >= next_look:
                    next_look = math.floor(self._pairs.count * LOOK_GROWTH) + 1
                    self._judgement = await self._judge()
                self._pair_seconds += max(self._elapsed - started, plan.period)
                if self._should_stop(reserved):
                    return
            # A server that fails quickly is not flooded.
            is_down = any(all(each.outcome.failed for each in half.records) for half in rounds)
            failures = failures + 1 if is_down else 0
            due = max(
                started + plan.period, next_start(started, self._elapsed, 0, failures, self._rng)
            )
            await asyncio.sleep(due - self._elapsed)

    def _should_stop(self, reserved: float) -> bool:
        """`reserved` is the time that the parts need, if there is a change to explain."""
        assert self._judgement is not None
        if self._judgement.is_final or self._pairs.items == self._gate.length.requests:
            return True
        return self._elapsed > self._duration - reserved and self._has_a_change_to_explain()

    def _has_a_change_to_explain(self) -> bool:
        pairs = self._pairs
        are_answering = not any(side.failed_pairs_in_a_row >= DOWN_AFTER for side in pairs.sides)
        return (
            pairs.ok_items >= LEAST_SAMPLES
            and are_answering
            and may_have_changed(pairs.latencies[self._signals[0].key])
        )

    def _parts(self) -> list[Part]:
        if self._pairs.ok_items < LEAST_SAMPLES:
            return []
        latencies, tokens = self._pairs.latencies, self._typical_size().output_tokens
        tpot = next((latencies[s.key] for s in self._signals if s.name == TPOT.name), None)
        return changed_parts(latencies[self._signals[0].key], tpot, self._part_samples, tokens)

    async def _judge(self) -> Judgement:
        probe = self._source.probe

        def judged() -> Judgement:
            is_back_to_back = not (probe.open_loop or probe.pace)
            return judge(self._pairs, self._signals, is_back_to_back, self._gate.tolerance)

        return judged() if self._pairs.count <= MOST_PAIRS_ON_LOOP else await in_thread(judged)

    def _typical_size(self) -> RequestSize:
        """Of a first turn, since the diagnostic requests have no history."""
        probe, old = self._source.probe, self._pairs.sides.old
        requests = max(old.first_turns, 1) * probe.batch_size
        return RequestSize(
            round((old.first_input_tokens.total or 0) / requests or probe.input_lengths.mean),
            round(old.first_output_tokens / requests or probe.output_lengths.mean)
            if probe.generates
            else 0,
        )

    def _caveats(self) -> list[str]:
        notes = [
            f"{side.name.capitalize()} server: {side.caveat}."
            for side in self._sides
            if side.caveat
        ]
        if self._awaited:
            notes.append(f"It ended while waiting for the {self._awaited} server's first replies.")
        return notes

    async def _report_progress(self) -> None:
        while self._observer:
            await asyncio.sleep(PROGRESS_EVERY)
            judgement = self._judgement if self._stage == "comparing" else None
            self._observer.show(
                Progress(
                    stage=self._stage,
                    length=self._gate.length,
                    elapsed=self._elapsed,
                    in_flight=sum(side.target.in_flight for side in self._sides),
                    summary=None,
                    pairs=self._pairs.count,
                    verdicts=judgement.verdicts if judgement else (),
                )
            )


def _described(side: Side) -> ComparedServer:
    server, endpoint = side.target.server, side.target.endpoint
    return ComparedServer(
        url=str(endpoint.address),
        backend=server.backend if server else None,
        model=endpoint.identifier(server.model) if server else None,
        server_version=endpoint.identifier(server.version) or None if server else None,
    )
