import random

import pytest

from tests.results.records import row
from tritonbench_attn.results.ranking import latency_interval, podium
from tritonbench_attn.results.repeats import combine


def test_repeats_give_the_median_and_an_interval_over_them_all():
    repeats = [
        row(ms=ms, repeat=n, latency_ci_ms=[ms - 0.1, ms + 0.1], baseline="aten", speedup=6 / ms)
        for n, ms in enumerate([1.0, 6.0, 2.0])
    ]
    (merged,) = combine(repeats)
    assert (merged.latency_ms, merged.speedup) == (2.0, 3.0)
    assert merged.latency_ci_ms == pytest.approx([0.9, 6.1])


@pytest.mark.parametrize("bad", [{"verdict": "fail"}, {"status": "crash"}, {"status": "oom"}])
@pytest.mark.parametrize("position", range(3))
def test_one_bad_repeat_is_not_hidden(bad, position):
    repeats = [row(repeat=n, speedup=2.0, **(bad if n == position else {})) for n in range(3)]
    (merged,) = combine(repeats)
    ((name, value),) = bad.items()
    assert getattr(merged, name) == value
    assert (merged.latency_ms, merged.speedup) == (None, None)
    assert merged.warnings == [f"{value} in 1 of 3 repeats"]


def test_a_crash_does_not_hide_a_wrong_answer():
    (merged,) = combine([row(verdict="fail"), row(status="crash", repeat=1)])
    assert (merged.status, merged.verdict) == ("crash", "fail")


def test_probes_and_their_trials_are_not_repeats_of_each_other():
    assert len(combine([row(ms=None, probe="a", trial=n) for n in (1, 2)])) == 2
    assert len(combine([row(ms=None, probe="a"), row(ms=None, probe="b")])) == 2


def test_a_wrong_answer_never_wins():
    top = podium([row("wrong", 0.1, verdict="fail"), row("slow", 3.0), row("fast", 1.0)])
    assert (top.winner.backend, top.lead, top.is_within_noise) == ("fast", 3.0, False)
    assert podium([row(verdict="fail")]) is None


def test_close_times_are_within_noise_unless_pairing_tells_them_apart():
    first = row("a", 1.0, spread=0.1)
    assert podium([first, row("b", 1.01, spread=0.1)]).is_within_noise
    paired = row("b", 1.01, spread=0.1, baseline="a", speedup_ci=[0.985, 0.995])
    assert not podium([first, paired]).is_within_noise
    contrary = row("b", 1.01, spread=0.1, baseline="a", speedup_ci=[1.01, 1.02])
    assert podium([first, contrary]).is_within_noise


def test_an_interval_from_samples_covers_the_median_about_95_times_in_100():
    covered = 0
    for seed in range(400):
        draw = random.Random(seed)
        samples = sorted(draw.lognormvariate(0, 0.1) for _ in range(41))
        low, high = latency_interval(row(ms=samples[20], samples_ms=samples))
        covered += low <= 1 <= high
    assert 0.92 <= covered / 400 <= 0.99


def test_only_rows_that_pass_are_ranked():
    others = [row("rough", 0.1, verdict="imprecise"), row("unchecked", 0.2, accuracy=None)]
    top = podium([*others, row("slow", 3.0), row("fast", 1.0)])
    assert (top.winner.backend, top.runner_up.backend) == ("fast", "slow")
    assert podium(others) is None
