"""A healthy figure's level, and how far its mean over each span of blocks strays from it."""

import math

from msgspec import Struct, field

SPANS = (1, 2, 4, 8, 16, 32, 64, 128)
HISTORY = 2 * SPANS[-1]
DRIFT_SPAN = 8
MEMORY = 40_000  # blocks: about a week
# A span's own estimate outweighs the guess from shorter ones after this many separate windows.
PRIOR_WINDOWS = 8
SIGMAS = 5.0
DRIFT_SIGMAS, MAX_DRIFT = 1.5, 0.2


class Mean(Struct, array_like=True):
    value: float = 0.0
    weight: float = 0.0

    def add(self, value: float, most: float = math.inf) -> None:
        self.weight = min(self.weight + 1, most)
        self.value += (value - self.value) / self.weight


class NoiseModel(Struct):
    level: Mean
    # Half the squared difference between neighbouring windows of each span (Allan's variance).
    # Unlike a plain variance, a slow creep does not widen it.
    steps: list[Mean] = field(default_factory=lambda: [Mean() for _ in SPANS])
    spread: Mean = field(default_factory=Mean)  # the plain variance, for DRIFT_SPAN

    def learn_noise(self, history: list[float]) -> None:
        """From the windows that end with the last of these values."""
        for span, steps in zip(SPANS, self.steps, strict=True):
            if len(history) >= 2 * span:
                step = (sum(history[-span:]) - sum(history[-2 * span : -span])) / span
                steps.add(step * step / 2, MEMORY)

    def learn_drift(self, history: list[float]) -> None:
        if len(history) >= DRIFT_SPAN:
            self.spread.add((sum(history[-DRIFT_SPAN:]) / DRIFT_SPAN - self.level.value) ** 2)

    @property
    def block_noise(self) -> float:
        return math.sqrt(self.steps[0].value)

    def noise(self) -> dict[int, float]:
        """Each span's standard deviation. One too long to have been seen often is extrapolated."""
        variances: list[float] = []
        for span, steps in zip(SPANS, self.steps, strict=True):
            guess = variances[-1] if variances else steps.value
            if len(variances) > 1 and variances[-2]:
                # Independent blocks halve the variance with each doubling. Real ones may not.
                guess *= min(1.0, max(0.5, variances[-1] / variances[-2]))
            windows = steps.weight / span
            variances.append(
                (windows * steps.value + PRIOR_WINDOWS * guess) / (windows + PRIOR_WINDOWS)
            )
        return {span: math.sqrt(v) for span, v in zip(SPANS, variances, strict=True)}

    def limits(self, noise: dict[int, float], doubt: float) -> dict[int, float]:
        """How far above the level a healthy window's mean never gets."""
        # What moves more slowly than a window, such as the time of day, is bounded, not normal.
        slow = max(0.0, self.spread.value - self.steps[SPANS.index(DRIFT_SPAN)].value)
        drift = min(DRIFT_SIGMAS * math.sqrt(slow), MAX_DRIFT)
        return {
            span: drift + SIGMAS * doubt * sigma * math.sqrt(1 + span / self.level.weight)
            for span, sigma in noise.items()
        }
