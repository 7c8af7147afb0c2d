"""The one 95% interval of a median, and the one rule for "slower"."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

Z_95 = 1.96
PROCESS_BIAS = 0.01  # between two processes that run the same code, which no sample shows
NOISY_HALF_WIDTH = 0.02
NOISY_DRIFT = 0.05


class Estimate(NamedTuple):
    value: float
    interval: list[float] | None  # None below six values, where no 95% interval exists


@functools.cache
def median_rank(count: int) -> int:
    """Returns the k whose k-th smallest and largest of `count` values bound the median, or 0."""
    from scipy.special import bdtr  # slow to import, and workers never need it

    # The true median is below the k-th smallest value with probability P(Binomial(n, 1/2) < k).
    return int((bdtr(range(count), count, 0.5) <= 0.025).sum())


def median_of(values: Sequence[float]) -> Estimate:
    ordered, rank = sorted(values), median_rank(len(values))
    interval = [ordered[rank - 1], ordered[-rank]] if rank else None
    return Estimate(statistics.median(ordered), interval)


def is_slower(ratio: Sequence[float], limit: float = 1) -> bool:
    """Whether the whole interval of one time over another lies past the limit."""
    return min(ratio) > limit


def inverse(ratio: Sequence[float]) -> list[float]:
    """Turns the interval of a speedup into that of a slowdown, or back."""
    return sorted(1 / end if end else float("inf") for end in ratio)


def speedup_of(times: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Estimates the median ratio over the rounds that both backends took part in."""
    return median_of([theirs / ours for ours, theirs in zip(times, baseline, strict=False)])


def across_processes(ratio: Estimate) -> Estimate:
    """Widens the interval of a ratio of two processes' times by their bias."""
    if ratio.interval is None:
        return ratio
    low, high = (
        math.hypot(math.log(end / ratio.value), Z_95 * PROCESS_BIAS) for end in ratio.interval
    )
    return Estimate(ratio.value, [ratio.value * math.exp(-low), ratio.value * math.exp(high)])


def is_noisy(times: Sequence[float]) -> bool:
    """Whether the median is uncertain, or was still moving while it was measured."""
    median, interval = median_of(times)
    if interval is None or (interval[1] - interval[0]) / 2 > NOISY_HALF_WIDTH * median:
        return True
    half = len(times) // 2
    drift = statistics.median(times[:half]) - statistics.median(times[half:])
    return abs(drift) > NOISY_DRIFT * median
