"""The parts of --against and bisect that need no worker."""

import dataclasses
import math
import random
import re

import pytest

from tests.results.records import row
from tests.revisions.repository import Repository
from tritonbench_attn.cli.main import main
from tritonbench_attn.compiler.figures import with_before
from tritonbench_attn.report.since_revision import conclusion
from tritonbench_attn.revisions.change import Kind
from tritonbench_attn.revisions.git import checked_out
from tritonbench_attn.revisions.git_bisection import bisecting
from tritonbench_attn.revisions.paired import Against, changes_against

OLDS = {"k": "k@main"}


def repeat(number, ratio, length=128, spread=0.01, **new):
    shared = {"repeat": number, "length": length, "baseline": "k@main", "spread": spread}
    return [
        row("k@main", 1.0, seed=2 * number, speedup=1.0, **shared),
        row("k", ratio, seed=2 * number + 1, speedup=1 / ratio, **shared | new),
    ]


def kind(*ratios, **new):
    rows = [each for number, ratio in enumerate(ratios) for each in repeat(number, ratio, **new)]
    (change,) = changes_against(rows, OLDS, 5)
    return change.kind


def test_only_a_second_pair_of_processes_makes_a_change_certain():
    assert kind(1.0) is Kind.SAME
    assert kind(1.5) is kind(0.5) is Kind.UNDECIDED
    assert (kind(1.1, 1.1), kind(0.9, 0.9)) == (Kind.SLOWER, Kind.FASTER)
    assert kind(1.3, 1.0) is kind(1.05, 1.05, 1.05) is Kind.UNDECIDED
    assert kind(1.0, verdict="imprecise") is kind(0.5, 0.5, verdict="fail") is Kind.LESS_ACCURATE


@pytest.mark.slow
def test_a_sweep_that_sits_on_the_threshold_seldom_raises_an_alarm_however_long_it_goes_on():
    draw, alarms = random.Random(0).gauss, 0
    for _ in range(40):
        rows, kinds = [], set()
        for number in range(6):
            for length in range(1, 11):
                rows += repeat(number, 1.05 * math.exp(draw(0, 0.01)), length, spread=0.0001)
            kinds |= {change.kind for change in changes_against(rows, OLDS, 5)}
        alarms += Kind.SLOWER in kinds
    assert alarms <= 1


def test_stalls_on_a_busy_machine_do_not_hide_a_slowdown():
    draw, rows = random.Random(0), []
    for each in [*repeat(0, 1.1), *repeat(1, 1.1)]:
        stalled = [ms * draw.choice((1, 1, 1, 30, 90)) for ms in each.samples_ms * 4]
        rows.append(dataclasses.replace(each, samples_ms=stalled))
    assert [change.kind for change in changes_against(rows, OLDS, 5)] == [Kind.SLOWER]


def test_one_wild_process_among_four_has_no_say():
    assert (kind(0.006, 1, 1, 1), kind(1, 170, 1, 1)) == (Kind.SAME, Kind.SAME)
    assert kind(1.1, 1.1, 0.006, 1.1) is Kind.SLOWER
    assert kind(1, 170, 170, 1) is kind(1, 1.5, 1) is Kind.UNDECIDED


def test_the_overall_interval_covers_the_truth_when_a_wild_process_spoils_the_mean():
    def overall(*ratios):
        rows = [*repeat(0, 1.1), *repeat(1, 1.1)]
        rows += [each for n, ratio in enumerate(ratios) for each in repeat(n, ratio, length=64)]
        line = conclusion(Against("main", "", 5, changes_against(rows, OLDS, 5), [], False))
        figures = re.search(r"time (\S+)% \((\S+)% to (\S+)%\) over 2 cases", line)
        return map(float, figures.groups())

    mean, low, high = overall(1.1, 1.1)
    assert 5 < low < mean == pytest.approx(10, abs=0.5) and mean < high < 15
    mean, low, high = overall(1.1, 1.1, 0.05)
    assert low < mean < -30 and high > 10


def test_a_case_that_is_no_longer_run_is_broken():
    old, new = repeat(0, 1.0)
    skipped = dataclasses.replace(row("k", status="skipped"), case_id=new.case_id)
    assert [change.kind for change in changes_against([old, skipped], OLDS, 5)] == [Kind.BROKEN]


def test_kernels_are_paired_by_their_tiles_and_then_in_order():
    def figures(*tiles):
        common = {"pass": "fwd", "kernel": "f", "warps": 4, "stages": 2}
        return [common | {"config": {"BLOCK": tile}} for tile in tiles]

    paired = with_before(figures(32, 64, 256), figures(64, 128))
    assert [each["before"] for each in paired] == [*figures(128, 64), None]


def test_a_shallow_sparse_worktree_is_read_whole(tmp_path):
    origin = Repository(tmp_path / "origin")
    commits = [origin.commit({"far/file": str(n), "pkg/__init__.py": ""}) for n in range(7)]
    origin.git("clone", "-q", "--depth=5", f"file://{origin.folder}", tmp_path / "clone")
    origin.git("-C", tmp_path / "clone", "worktree", "add", "-q", "--detach", tmp_path / "tree")
    origin.git("-C", tmp_path / "tree", "sparse-checkout", "set", "pkg")
    (tmp_path / "tree/pkg/_version.py").write_text("built")
    with checked_out(tmp_path / "tree", "HEAD~2") as checkout:
        assert (checkout.folder / "far/file").read_text() == "4"
        assert (checkout.folder / "pkg/_version.py").read_text() == "built"
    with bisecting(tmp_path / "tree", commits[2], commits[6]) as bisection:
        while commit := bisection.next_commit():
            bisection.mark(commit, "bad" if commits.index(commit) >= 5 else "good")
        assert bisection.suspects == [commits[5]]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--kernel k.py:f --against nowhere", "'nowhere' is no commit"),
        ("--kernel k.py:f --against=", "'' is no commit"),
        ("--kernel k.py:f --against=--all", "is no commit"),
        ("--kernel k.py:f --against HEAD --baseline aten", "cannot be combined"),
        ("bisect --good HEAD check --kernel k.py:f", "the same commit"),
        ("bisect --good HEAD --bad HEAD~ check --kernel k.py:f", "not an ancestor"),
        ("bisect --good HEAD~ check --bad HEAD", "goes before"),
        ("bisect --good HEAD~ run --save x.jsonl", "takes no --save"),
    ],
)
def test_bad_input_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    repo = Repository(tmp_path)
    repo.commit({"k.py": "1"}), repo.commit({"k.py": "2"})
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
