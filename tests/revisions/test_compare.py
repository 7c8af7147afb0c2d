import math
import random
import re
from pathlib import Path

import pytest

from tests.results.records import GPU, row
from tritonbench_attn.errors import UsageError
from tritonbench_attn.report.comparison import comparison_table
from tritonbench_attn.results.reader import Run
from tritonbench_attn.revisions.change import Kind
from tritonbench_attn.revisions.compare import compare
from tritonbench_attn.revisions.estimates import Measurement, Pair, effects, mean_effect, measure

STEADY = row("steady")


def run(*rows, environment=GPU, **header):
    return Run(Path("run.jsonl"), {"environment": environment} | header, list(rows))


def judged(before, after, **options):
    """The kind of change of sdpa's row, and the exit code."""
    comparison = compare([run(STEADY, *before)], [run(STEADY, *after)], **options)
    (change,) = [each for each in comparison.changes if each.row.backend == "sdpa"]
    return change.kind, comparison.exit_code


def repeats(*times, **fields):
    return [row(ms=ms, repeat=n, **fields) for n, ms in enumerate(times)]


@pytest.mark.parametrize(
    ("after", "threshold", "expected"),
    [
        (row(ms=1.2), 5, (Kind.SLOWER, 1)),
        (row(ms=1.07), 5, (Kind.SLOWER, 1)),
        (row(ms=1.049), 5, (Kind.UNDECIDED, 0)),
        (row(ms=1.051), 5, (Kind.UNDECIDED, 3)),
        (row(ms=0.8, spread=0.5), 5, (Kind.UNDECIDED, 0)),
        (row(ms=1.03), 5, (Kind.SAME, 0)),
        (row(ms=1.03), 1, (Kind.SLOWER, 1)),
        (row(ms=1.2), 30, (Kind.SAME, 0)),
        (row(ms=0.8), 5, (Kind.FASTER, 0)),
        (row(ms=1.2, spread=0.5), 5, (Kind.UNDECIDED, 3)),
        (row(ms=1.08, samples_ms=None), 5, (Kind.UNDECIDED, 3)),
        (row(ms=2.0, samples_ms=None), 5, (Kind.SLOWER, 1)),
        (row(ms=None), 5, (Kind.UNDECIDED, 0)),
    ],
)
def test_speed(after, threshold, expected):
    assert judged([row()], [after], threshold_pct=threshold) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"verdict": "imprecise"}, (Kind.LESS_ACCURATE, 1)),
        ({}, {"verdict": "fail", "ms": 0.1}, (Kind.LESS_ACCURATE, 1)),
        ({"verdict": "imprecise"}, {"verdict": "fail"}, (Kind.LESS_ACCURATE, 1)),
        ({"accuracy": None}, {"verdict": "fail"}, (Kind.LESS_ACCURATE, 1)),
        ({"accuracy": None}, {}, (Kind.UNCHECKED, 3)),
        ({"accuracy": None}, {"verdict": "imprecise"}, (Kind.UNCHECKED, 3)),
        ({}, {"accuracy": None}, (Kind.UNCHECKED, 3)),
        ({"accuracy": None}, {"accuracy": None, "ms": 0.5}, (Kind.UNCHECKED, 3)),
        ({"accuracy": None}, {"accuracy": None, "ms": 2.0}, (Kind.SLOWER, 1)),
        ({"status": "crash"}, {"accuracy": None}, (Kind.UNCHECKED, 3)),
        (None, {"accuracy": None}, (Kind.UNCHECKED, 3)),
        ({"verdict": "imprecise"}, {}, (Kind.FIXED, 0)),
        ({"verdict": "imprecise"}, {"ms": 1.2, "spread": 0.5}, (Kind.UNDECIDED, 3)),
        *(
            ({}, {"status": status}, (Kind.BROKEN, 1))
            for status in ("error", "crash", "timeout", "oom", "skipped")
        ),
        ({}, None, (Kind.MISSING, 1)),
        ({"status": "error"}, None, (Kind.SAME, 0)),
        ({"status": "error"}, {"status": "crash"}, (Kind.FAILING, 0)),
        ({"verdict": "fail"}, {"verdict": "fail", "ms": 9.0}, (Kind.FAILING, 0)),
        ({"verdict": "fail", "ms": 0.1}, {}, (Kind.FIXED, 0)),
        ({"status": "oom"}, {}, (Kind.FIXED, 0)),
        ({"verdict": "imprecise"}, {"ms": 2.0}, (Kind.SLOWER, 1)),
        (None, {}, (Kind.NEW, 0)),
        (None, {"verdict": "fail"}, (Kind.FAILING, 0)),
        ({"ms": None, "probe": "p"}, {"ms": None, "probe": "p"}, (Kind.SAME, 0)),
    ],
)
def test_status_and_accuracy(before, after, expected):
    sides = ([] if fields is None else [row(**fields)] for fields in (before, after))
    assert judged(*sides) == expected


def test_a_failure_in_one_repeat_counts():
    flaky = [row(), row(status="crash", repeat=1)]
    assert judged(repeats(1, 1), flaky) == (Kind.BROKEN, 1)
    assert judged(flaky, flaky) == (Kind.FAILING, 0)
    assert judged(flaky, [row(status="crash")]) == (Kind.BROKEN, 1)


def test_the_spread_between_repeats_outweighs_tight_samples():
    assert judged(repeats(0.8, 1, 1.2), repeats(1, 1.2, 1.4)) == (Kind.UNDECIDED, 3)
    assert judged(repeats(0.99, 1, 1.01), repeats(1.19, 1.2, 1.21)) == (Kind.SLOWER, 1)


def test_files_of_the_same_code_are_repeats_and_older_commits_are_not():
    def side(*times, commit="a"):
        return [run(row(ms=ms), environment=GPU | {"git_commit": commit}) for ms in times]

    assert compare(side(0.8, 1.2, 1), side(1, 1.4, 1.2)).exit_code == 3
    comparison = compare(side(9, commit="old") + side(1), side(1.2))
    assert comparison.exit_code == 1
    assert "left out 1 older" in comparison.notes[0]


def test_relative_to_cancels_a_slower_machine_but_not_a_slower_kernel():
    base = [run(row("aten", 4.0), row("a", 1.0), row("b", 1.0))]
    new = [run(row("aten", 6.0), row("a", 1.5), row("b", 1.8))]
    absolute = compare(base, new)
    assert len(absolute.regressions) == 3
    assert "Every backend was slower" in absolute.notes[0]
    (change,) = compare(base, new, relative_to="aten").regressions
    assert (change.row.backend, change.effect.ratio) == ("b", pytest.approx(1.2))


def test_relative_to_pairs_samples_by_round():
    def side(ms):
        return [run(row("aten", 4.0, spread=0.5, seed=ms), row("a", ms, spread=0.5, seed=ms))]

    assert compare(side(1.0), side(1.1), relative_to="aten").exit_code == 1


def test_pairs_end_where_the_slower_backend_stopped():
    slow, fast = row("aten", 4.0, samples_ms=[4.0] * 9), row(ms=2.0, samples_ms=[1] * 9 + [2] * 30)
    assert measure(fast, slow)[:2] == (pytest.approx(math.log(0.25)), 0)


def test_a_row_measured_later_is_judged_by_its_stored_speedup():
    reference = row("aten", 4.0, baseline="aten", speedup=1.0)
    later = row("a", 3.0, baseline="aten", speedup=4.0, resumed=True)
    assert math.exp(measure(later, reference).value) == pytest.approx(0.25)


@pytest.mark.parametrize(("ms", "code"), [(1.0, 0), (2.0, 3)])
def test_a_case_without_its_reference_is_undecided_and_its_own_times_are_the_estimate(ms, code):
    before, after = [row("other"), row(length=64)], [row("other"), row(ms=ms, length=64)]
    assert judged(before, after, relative_to="steady") == (Kind.UNDECIDED, code)


@pytest.mark.parametrize(("noisy", "code"), [("a", 0), ("ab", 0), ("abc", 3)])
def test_most_rows_must_be_decided(noisy, code):
    side = [run(*(row(name, spread=0.5 if name in noisy else 0.002) for name in "abcd"))]
    assert compare(side, side).exit_code == code


def test_rows_whose_time_is_not_judged_do_not_outvote_the_undecided():
    rows = [STEADY, row("noisy", spread=0.5), row("interpreted", None)]
    comparison = compare([run(*rows)], [run(*rows, row("added"))], relative_to="steady")
    assert comparison.exit_code == 3


def test_a_regression_wins_over_every_doubt():
    base = [run(row("a"), row("b"), row("c"), row("d"))]
    doubtful = [row("b", accuracy=None), row("c", 1.2, spread=0.5), row("d", spread=0.5)]
    assert compare(base, [run(row("a"), *doubtful)]).exit_code == 3
    assert compare(base, [run(row("a", 2.0), *doubtful)]).exit_code == 1


def test_worst_first_and_the_mean_of_what_both_sides_timed():
    base = [run(*(row(name) for name in "abcdef"))]
    after = [row("a", 0.5), row("b", 2.0), row("c", 8.0), row("d", 0.01, verdict="fail")]
    comparison = compare(base, [run(*after, row("f", status="crash"), row("g", 100.0))])
    assert "".join(change.row.backend for change in comparison.changes) == "dfecbag"
    timed = [change.effect for change in comparison.changes if change.effect]
    assert mean_effect(timed).ratio == pytest.approx(2.0)
    assert "Time: +100.0% (geometric mean over 3 rows" in comparison_table(comparison)


def test_no_rows_in_common():
    skip = row("flash_v2", status="skipped")
    assert compare([run(row("a"), skip)], [run(row("b"), skip)]).exit_code == 3
    assert compare([run(row())], [run(row(mode="bwd"))]).exit_code == 3
    assert compare([run(row())], [run()]).exit_code == 3


def test_a_shard_that_both_sides_lack():
    side = [run(row(), sweep="s", shard=[1, 2])]
    assert compare(side, side).exit_code == 3


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (run(row(timer="events"), environment={"device_name": "Other"}), "Test GPU -> Other"),
        (run(row(timer="wall")), "timer: events -> wall"),
        (run(row(timer="events", cache="warm")), "cache: cold -> warm"),
    ],
)
def test_unlike_measurements_are_refused_unless_allowed(other, message):
    base = [run(row(timer="events", cache="cold"))]
    with pytest.raises(UsageError, match=message):
        compare(base, [other])
    assert message in compare(base, [other], allow_mismatch=True).environment_changes[0]


def test_changed_versions_are_listed_and_a_device_index_is_not():
    upgraded = GPU | {"device": "cuda:1", "driver": "2.0"}
    upgraded["versions"] = GPU["versions"] | {"torch": "2.12.0"}
    comparison = compare([run(row())], [run(row(), environment=upgraded)])
    assert set(comparison.environment_changes) == {"driver: 1.0 -> 2.0", "torch: 2.11.0 -> 2.12.0"}


def simulate(draw, rows, *, repeats, drift, noise, slowdown=0.0):
    """Effects where each repeat has a `drift` that its samples, of known `noise`, do not show."""

    def side(shift):
        error = math.hypot(drift, noise)
        return [Measurement(draw.gauss(shift, error), noise**2, 40) for _ in range(repeats)]

    shifts = [math.log(1 + slowdown)] + [0.0] * (rows - 1)
    return effects([Pair(side(0), side(shift), "family") for shift in shifts])


@pytest.mark.parametrize(
    ("rows", "repeats", "drift", "noise"),
    [(1, 1, 0, 0.05), (100, 1, 0, 0.05), (1, 3, 0.1, 0.001), (40, 2, 0.1, 0.001)],
)
def test_false_alarms_stay_under_1_in_20_even_at_a_threshold_of_0(rows, repeats, drift, noise):
    draw = random.Random(0)
    trials = (simulate(draw, rows, repeats=repeats, drift=drift, noise=noise) for _ in range(200))
    assert sum(any(effect.low > 1 for effect in trial) for trial in trials) <= 10


@pytest.mark.parametrize("repeats", [1, 3])
def test_drift_is_allowed_for_and_one_slow_row_in_100_is_still_found(repeats):
    draw = random.Random(0)
    settings = {"repeats": repeats, "drift": 0.015, "noise": 0.001, "slowdown": 0.2}
    trials = [simulate(draw, 100, **settings) for _ in range(60)]
    assert sum(trial[0].low > 1.05 for trial in trials) >= 57
    assert sum(any(effect.low > 1.05 for effect in trial[1:]) for trial in trials) <= 3


def test_samples_that_wander_count_for_less_than_the_same_ones_shuffled():
    ramp = [1 + n / 1000 for n in range(400)]
    shuffled = random.Random(0).sample(ramp, len(ramp))
    assert measure(row(samples_ms=ramp)).variance > 10 * measure(row(samples_ms=shuffled)).variance


@pytest.mark.parametrize(
    ("was", "now", "seed", "kind"),
    [
        ("pass", "imprecise", 0, Kind.LESS_ACCURATE),
        ("pass", "imprecise", 1, Kind.SAME),
        ("imprecise", "pass", 1, Kind.SAME),
        ("pass", "fail", 1, Kind.BROKEN),
        ("fail", "pass", 1, Kind.UNDECIDED),
    ],
)
def test_another_seed_is_no_change_in_accuracy(was, now, seed, kind):
    base = [run(row(verdict=was), method={"seed": 0})]
    new = [run(row(verdict=now), method={"seed": seed})]
    assert [change.kind for change in compare(base, new).changes] == [kind]


@pytest.mark.parametrize("relative_to", [None, "aten"])
def test_a_percentage_is_the_change_between_the_two_figures_beside_it(relative_to):
    def side(times, reference):
        return [run(row("mine", ms), row("aten", reference)) for ms in times]

    comparison = compare(side([1, 1, 1], 2), side([1, 1, 8], 3), relative_to=relative_to)
    (line,) = [line for line in comparison_table(comparison).splitlines() if " mine " in line]
    before, after = map(float, re.findall(r" (\d+\.\d+)(?= )", line))
    assert re.search(r"[+-][\d.]+%", line)[0] == f"{after / before - 1:+.1%}"
