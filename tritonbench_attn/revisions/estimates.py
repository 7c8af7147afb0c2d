"""How much a row's time changed, and how sure that is. See docs/how-it-works/timing.md.

Everything is in natural logs, where a ratio is a difference and noise is alike for all sizes.
"""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from tritonbench_attn.results.intervals import PROCESS_BIAS, Z_95, median_rank
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

FALSE_ALARMS = 0.05  # for the whole comparison, however many rows it has
UNKNOWN_NOISE = 0.03  # of a time that comes with no samples and no interval
BORROWED_DEGREES = 8  # how much the other rows' spread between repeats counts beside a row's own
MAX_SCATTER = 0.03  # beyond this, differences between rows may be real changes
MIN_SCATTER_PAIRS = 12
_MANY_DEGREES = 1000
_STRETCHES = 4
_MIN_STRETCH = 8
_QUARTILE_OF_GAP = 0.4506  # the first quartile of |x - y|, for independent standard normals


class Measurement(NamedTuple):
    """One repeat's log time, with the uncertainty that its own samples show."""

    value: float
    variance: float
    degrees: int  # of freedom, in that variance


@dataclass(frozen=True)
class Pair:
    """A row's repeats on both sides."""

    base: list[Measurement]
    new: list[Measurement]
    series: Hashable  # rows that a change to the code would move together


class Effect(NamedTuple):
    """New time over base time, with an interval that holds for all rows at once."""

    base: float  # the geometric mean of its repeats: in ms, or as a ratio to the reference
    new: float
    low: float
    high: float

    @property
    def ratio(self) -> float:
        return self.new / self.base


def measure(row: Row, reference: Row | None = None, stall: float = math.inf) -> Measurement:
    """Measures `row`'s time, or its ratio to `reference`. Both must have a time.

    A round is left out if either took over `stall` times its own median.
    """
    if reference is None:
        return _measure_alone(row)
    if (rounds := _shared_rounds(row, reference)) > 1:
        mine, theirs = (np.array(each.samples_ms, float)[:rounds] for each in (row, reference))
        if mine.all() and theirs.all():
            ratios = np.log(mine) - np.log(theirs)
            calm = (mine <= stall * np.median(mine)) & (theirs <= stall * np.median(theirs))
            return _measure_samples(ratios[calm] if calm.sum() >= _MIN_STRETCH else ratios)
    own, other = _measure_alone(row), _measure_alone(reference)
    value = own.value - other.value
    has_one_baseline = row.baseline is not None and row.baseline == reference.baseline
    if row.speedup and reference.speedup and has_one_baseline:
        value = math.log(reference.speedup / row.speedup)  # each was paired with the baseline
    return Measurement(value, own.variance + other.variance, min(own.degrees, other.degrees))


def _shared_rounds(row: Row, other: Row) -> int:
    """Counts the rounds in which both were sampled. A row measured alone or later has none."""
    if (row.baseline, row.resumed) != (other.baseline, other.resumed):
        return 0
    return min(len(row.samples_ms or ()), len(other.samples_ms or ()))


def _measure_alone(row: Row) -> Measurement:
    assert row.latency_ms is not None
    value = math.log(row.latency_ms)
    samples = np.array(row.samples_ms or (), float)
    samples = samples[samples > 0]
    if len(samples) > 1:
        return _measure_samples(np.log(samples))._replace(value=value)
    if row.latency_ci_ms and min(row.latency_ci_ms) > 0:
        low, high = map(math.log, row.latency_ci_ms)
        return Measurement(value, ((high - low) / (2 * Z_95)) ** 2, _MANY_DEGREES)
    return Measurement(value, UNKNOWN_NOISE**2, _MANY_DEGREES)


def _measure_samples(logs: NDArray[np.float64]) -> Measurement:
    """Returns the median, and its variance from the samples nearest it in rank."""
    size, ordered = len(logs), np.sort(logs)
    outside = max(0, median_rank(size) - 1)
    step = (ordered.item(-1 - outside) - ordered.item(outside)) / (size - 1 - 2 * outside)
    variance = step**2 * size / 4
    if (length := size // _STRETCHES) >= _MIN_STRETCH:
        # Ranks take the samples to be independent, which they are not while the machine drifts.
        stretches = np.sort(logs[: length * _STRETCHES].reshape(_STRETCHES, length))
        medians = stretches[:, length // 2].tolist()
        mean = sum(medians) / _STRETCHES
        wander = sum((median - mean) ** 2 for median in medians) / (_STRETCHES - 1)
        variance = max(variance, wander / _STRETCHES)
    median = (ordered.item((size - 1) // 2) + ordered.item(size // 2)) / 2
    return Measurement(median, variance, size - 1)


def effects(pairs: Sequence[Pair]) -> list[Effect]:
    """Estimates each pair's change, with intervals that hold for all of them at once."""
    if not pairs:
        return []
    changes = [_mean(pair.new) - _mean(pair.base) for pair in pairs]
    floor = _scatter(pairs, changes) ** 2
    variances, degrees = zip(*_uncertainties(pairs), strict=True)
    # Bonferroni: each of the rows gets an equal share of the false alarms.
    critical = {n: -float(stdtrit(n, FALSE_ALARMS / 2 / len(pairs))) for n in set(degrees)}
    margins = (
        critical[n] * math.sqrt(max(v, floor)) for v, n in zip(variances, degrees, strict=True)
    )
    return [
        Effect(*map(_exp, (_mean(pair.base), _mean(pair.new), change - margin, change + margin)))
        for pair, change, margin in zip(pairs, changes, margins, strict=True)
    ]


def paired_effect(repeats: Sequence[Measurement], base_ms: float, comparisons: int) -> Effect:
    """Estimates a change from each repeat's ratio to a base timed in the same rounds.

    The false alarms are shared among the comparisons, and among the looks after each repeat, so
    that it is safe to go on until the interval decides. The mean is trimmed, by a quarter at
    each end: a process whose threads share a core can take 100 times as long, which no wait
    outweighs.
    """
    count = len(repeats)
    kept = sorted(repeats)[count // 4 : count - count // 4]
    winsorized = np.clip([repeat.value for repeat in repeats], kept[0].value, kept[-1].value)
    spread = winsorized.var(ddof=1) * count / len(kept) if count > 1 else 0  # Tukey and McLaughlin
    expected = statistics.fmean(repeat.variance for repeat in kept) + PROCESS_BIAS**2
    # Trimming costs normal data up to a sixth of its weight.
    variance = max(expected / (count - (count - len(kept)) / 3), spread / len(kept))
    share = FALSE_ALARMS / comparisons / (count * (count + 1))
    degrees = min(sum(repeat.degrees for repeat in kept), _MANY_DEGREES)
    change, margin = _mean(kept), -stdtrit(degrees, share / 2) * math.sqrt(variance)
    return Effect(base_ms, base_ms * _exp(change), _exp(change - margin), _exp(change + margin))


def mean_effect(parts: Sequence[Effect]) -> Effect:
    """Takes the geometric mean. All the intervals hold at once, so their ends' means bound it."""
    return Effect(*map(statistics.geometric_mean, zip(*parts, strict=True)))


def _uncertainties(pairs: Sequence[Pair]) -> list[tuple[float, int]]:
    """Returns each change's variance and degrees of freedom.

    Two or three repeats say little about a row's spread, so it is averaged with the typical
    row's.
    """
    spreads = [_spread_between_repeats(pair) for pair in pairs]
    noises = [statistics.fmean([m.variance for m in pair.base + pair.new]) for pair in pairs]
    all_degrees = sum(n for _, n in spreads)
    # A sample variance's median lies below its mean, by this factor (Wilson and Hilferty).
    excesses = [
        squares / n / (1 - 2 / (9 * n)) ** 3 - noise
        for (squares, n), noise in zip(spreads, noises, strict=True)
        if n
    ]
    typical_drift = max(0, statistics.median(excesses or [0]))
    found = []
    for pair, (squares, own), noise in zip(pairs, spreads, noises, strict=True):
        spread, degrees = noise, min(pair.base[0].degrees + pair.new[0].degrees, _MANY_DEGREES)
        if all_degrees:
            borrowed = min(BORROWED_DEGREES, all_degrees - own)
            degrees = own + borrowed
            blended = (squares + borrowed * (noise + typical_drift)) / degrees
            spread = max(noise, blended, squares / max(own, 1))  # calm rows never excuse a wild one
        found.append((spread / len(pair.base) + spread / len(pair.new), degrees))
    return found


def _spread_between_repeats(pair: Pair) -> tuple[float, int]:
    """Returns the sum of squares around each side's mean, and its degrees of freedom."""
    squares = 0.0
    for side in (pair.base, pair.new):
        mean = _mean(side)
        squares += sum((measurement.value - mean) ** 2 for measurement in side)
    return squares, len(pair.base) + len(pair.new) - 2


def _scatter(pairs: Sequence[Pair], changes: Sequence[float]) -> float:
    """Estimates drift between runs, from how unevenly a backend's neighbouring rows changed.

    It is read from the smallest quarter of the gaps, which real regressions leave alone.
    """
    groups = group_by(range(len(pairs)), lambda index: pairs[index].series).values()
    gaps = sorted(abs(changes[a] - changes[b]) for rows in groups for a, b in pairwise(rows))
    if len(gaps) < MIN_SCATTER_PAIRS:
        return 0.0
    return min(gaps[len(gaps) // 4] / _QUARTILE_OF_GAP, MAX_SCATTER)


def _mean(side: Sequence[Measurement]) -> float:
    return sum(measurement.value for measurement in side) / len(side)


def _exp(value: float) -> float:
    return math.exp(max(-100, min(value, 100)))
