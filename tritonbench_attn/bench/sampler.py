"""Samples a case's backends in shuffled rounds, so that drift hits all of them alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tritonbench_attn.bench.timers import Reading

MIN_ROUNDS = 8  # enough for a 95% interval of the median
_MIN_ROUNDS_FOR_PRECISION = 30
_SETTLED = 0.02
_SETTLE_WINDOW = 5


@dataclass(frozen=True)
class Policy:
    """How long to warm up and to sample.

    Times are each backend's own, on the host's clock. They include all that goes with a sample,
    such as writing new values and judging the answer.
    """

    warmup_ms: float | None = None  # exactly this long, rather than until times settle
    rep_ms: float | None = None  # exactly this long, rather than until precise
    sleep_s: float = 0  # above 0, each backend idles this long and is then sampled alone
    precision: float = 0.005  # the half-width of the 95% interval, over the median
    min_warmup_ms: float = 10
    max_warmup_ms: float = 500
    max_ms: float = 1000
    max_rounds: int = 1000


@dataclass
class Series:
    """One backend's samples. `take` returns None when it has failed or can afford no more."""

    take: Callable[[], Reading | None]
    readings: list[Reading] = field(default_factory=list)
    spent_ms: float = 0
    is_out: bool = False

    @property
    def times(self) -> list[float]:
        return [reading.ms for reading in self.readings]


class Sampler:
    """Samples several series in shared rounds, so reading i of any two is from the same round.

    A series that stops never rejoins. With `Policy.sleep_s`, each has rounds of its own instead.
    """

    def __init__(
        self,
        policy: Policy,
        now_ms: Callable[[], float],
        seed: int | None = None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._policy, self._now_ms, self._sleep = policy, now_ms, sleep
        self._random = random.Random(seed)

    def run(self, series: Mapping[str, Series], baseline: str | None) -> None:
        if not self._policy.sleep_s:
            self._run_together(list(series.values()), series.get(baseline or ""))
            return
        for one in series.values():  # so that none inherits the heat and clocks of another
            self._sleep(self._policy.sleep_s)
            self._run_together([one], None)

    def _run_together(self, everyone: list[Series], baseline: Series | None) -> None:
        while cold := [one for one in everyone if not one.is_out and not self._is_warm(one)]:
            self._round(cold)
        warm_up = [one.readings for one in everyone]
        for one in everyone:
            one.readings, one.spent_ms = [], 0
        self._sample(everyone, baseline)
        for one, readings in zip(everyone, warm_up, strict=True):
            one.readings = one.readings or readings  # all that a very slow backend could afford

    def _sample(self, everyone: list[Series], baseline: Series | None) -> None:
        rounds, next_look = 0, _MIN_ROUNDS_FOR_PRECISION
        while active := [one for one in everyone if not one.is_out and not self._is_spent(one)]:
            self._round(active)
            rounds += 1
            # Looking rarely costs less, and gives luck fewer chances to stop the sampling.
            if self._policy.rep_ms is None and rounds >= next_look:
                next_look = math.ceil(1.5 * rounds)
                if all(self._is_precise(one, baseline) for one in active):
                    return

    def _round(self, series: list[Series]) -> None:
        for one in self._random.sample(series, len(series)):
            started = self._now_ms()
            reading = one.take()
            one.spent_ms += self._now_ms() - started
            if reading is None:
                one.is_out = True
            else:
                one.readings.append(reading)

    def _is_warm(self, one: Series) -> bool:
        policy = self._policy
        if policy.warmup_ms is not None:
            return one.spent_ms >= policy.warmup_ms
        if one.spent_ms >= policy.max_warmup_ms:
            return True
        count = len(one.readings)
        if one.spent_ms < policy.min_warmup_ms or count < 2 * _SETTLE_WINDOW:
            return False
        # Windows grow with the count, so that a slow ramp is not mistaken for a plateau.
        span, times = max(_SETTLE_WINDOW, count // 3), one.times
        before, now = map(statistics.median, (times[-2 * span : -span], times[-span:]))
        return abs(now - before) <= _SETTLED * now

    def _is_spent(self, one: Series) -> bool:
        policy, rounds = self._policy, len(one.readings)
        if rounds < MIN_ROUNDS:
            return False
        if policy.rep_ms is not None:
            return one.spent_ms >= policy.rep_ms
        return one.spent_ms >= policy.max_ms or rounds >= policy.max_rounds

    def _is_precise(self, one: Series, baseline: Series | None) -> bool:
        compared = [one.times]
        if baseline and len(baseline.readings) == len(one.readings):
            compared.append([a / b for a, b in zip(baseline.times, one.times, strict=True) if b])
        return all(_rough_half_width(values) <= self._policy.precision for values in compared)


def _rough_half_width(values: Sequence[float]) -> float:
    """Estimates the half-width of the median's 95% interval. It only decides when to stop."""
    if len(values) < 2:
        return math.inf
    low, middle, high = statistics.quantiles(values, n=4)
    return 1.82 * (high - low) / math.sqrt(len(values)) / middle if middle else math.inf
