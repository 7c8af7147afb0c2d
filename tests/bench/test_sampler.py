import math
import random
import statistics

import pytest

from tritonbench_attn.bench.sampler import MIN_ROUNDS, Policy, Sampler, Series
from tritonbench_attn.bench.timers import Reading
from tritonbench_attn.results.intervals import is_noisy, median_of, speedup_of


def sample(policy=None, **costs):
    """Each cost is a function of a fake clock. Returns the series and the order of calls."""
    clock, order = [0.0], []

    def take(name):
        order.append(name)
        if (ms := costs[name](clock[0])) is None:
            return None
        clock[0] += ms
        return Reading(ms, ms)

    series = {name: Series(lambda name=name: take(name)) for name in costs}
    Sampler(policy or Policy(), lambda: clock[0], seed=0).run(series, next(iter(costs)))
    return series, order


def test_drift_cancels_in_the_speedup():
    def drifting(factor):
        return lambda now: factor * (1 + now / 500)

    done, _ = sample(a=drifting(1), b=drifting(1.05))
    low, high = speedup_of(done["b"].times, done["a"].times).interval
    assert low < 1 / 1.05 < high < 0.96
    assert is_noisy(done["a"].times)


def test_each_round_has_everyone_once_in_a_fresh_order():
    _, order = sample(Policy(warmup_ms=0, rep_ms=60), a=lambda _: 1, b=lambda _: 1, c=lambda _: 1)
    rounds = [tuple(order[i : i + 3]) for i in range(0, len(order), 3)]
    assert all(sorted(one) == ["a", "b", "c"] for one in rounds)
    assert len(set(rounds)) == 6


def test_warm_up_outlasts_a_ramp():
    done, _ = sample(a=lambda now: 1 + 3 * math.exp(-now / 30))
    assert statistics.median(done["a"].times) == pytest.approx(1, rel=0.01)


def test_steady_times_stop_early_and_noisy_ones_at_the_cap():
    rng = random.Random(0)
    steady, _ = sample(a=lambda _: 5 + rng.random() / 100)
    noisy, _ = sample(a=lambda _: 5 + 5 * rng.random())
    assert len(steady["a"].times) == 30 and not is_noisy(steady["a"].times)
    assert 1000 <= sum(noisy["a"].times) < 1010 and is_noisy(noisy["a"].times)


def test_explicit_times_override_both_rules():
    done, order = sample(Policy(warmup_ms=7, rep_ms=2000), a=lambda _: 1)
    assert (len(order), len(done["a"].times)) == (2007, 2000)


def test_a_slow_backend_does_not_starve_a_fast_one():
    rng = random.Random(0)
    done, _ = sample(slow=lambda _: 900, fast=lambda _: 1 + rng.random())
    assert len(done["slow"].times) == MIN_ROUNDS
    assert len(done["fast"].times) > 500


def test_the_others_go_on_when_one_drops_out():
    done, _ = sample(Policy(warmup_ms=0), a=lambda _: 1, b=lambda now: 1 if now < 10 else None)
    assert len(done["b"].times) < 7 < len(done["a"].times)


def test_a_backend_that_can_afford_only_its_warm_up_keeps_that_reading():
    done, _ = sample(slow=lambda now: 1500 if now < 1500 else None)
    assert done["slow"].times == [1500]


@pytest.mark.parametrize("count", [6, 8, 30, 200])
def test_the_interval_covers_the_true_median_of_skewed_times(count):
    rng = random.Random(count)
    draws = [[rng.lognormvariate(0, 1) for _ in range(count)] for _ in range(600)]
    covered = [low <= 1 <= high for low, high in (median_of(one).interval for one in draws)]
    assert 0.93 <= statistics.fmean(covered) < 0.999


def test_five_samples_have_no_interval_and_count_as_noisy():
    assert median_of([1, 1, 1, 1, 1]) == (1, None)
    assert is_noisy([1, 1, 1, 1, 1])
