"""The gate reads the kernel's own conditions, goes to both sides of them, and says what is left."""

import json
import re
import shlex
import sys

import pytest

from tests.gate import branching
from tests.gate.running import first, gate
from tests.helpers import WITH_TESTS, cli, line_of
from tritonbench_attn.gate.coverage import lines_never_run
from tritonbench_attn.problem import Mode

pytestmark = pytest.mark.slow


def short_gate(kernel):
    """Runs only the cheapest generated trials, and those that they lead to."""
    running = gate(kernel, "combinations", modes=(Mode.FWD_NO_GRAD,))
    running.plan.steps[:] = sorted(running.plan.steps, key=lambda step: step.case.tiles)[:70]
    return running, list(running.rows())


def unreached(running):
    found = lines_never_run(running.traces())
    return [
        (f"{each['file']}:{each['first']}", each["last"] - each["first"] + 1)
        for each in found
        if each["file"] == branching.__file__
    ]


def test_it_meets_several_conditions_at_once():
    _, rows = short_gate(branching.has_three_conditions)
    failure = first(rows)
    assert failure.steered_to == line_of(branching.__file__, "batch == 5")
    assert failure.case.batch == 5 and failure.case.group_size == 11
    assert "aimed at" in failure.accuracy["explanation"]


def test_it_goes_on_into_nested_branches():
    case = first(short_gate(branching.has_nested_conditions)[1]).case
    assert case.d_head in (88, 104) and case.seq_len_kv == 777


def test_it_follows_a_count_of_tiles():
    assert 1280 < first(short_gate(branching.counts_its_splits)[1]).case.seq_len_kv <= 1312


def test_it_tries_each_side_of_a_named_constant():
    _, rows = short_gate(branching.is_wrong_at_one_edge)
    verdicts = {row.case.seq_len_kv: row.verdict for row in rows if row.steered_to}
    assert [verdicts[keys] for keys in (3000, 3001, 3002)] == ["pass", "fail", "pass"]


def test_it_reads_the_branches_of_an_interpreted_kernel():
    running, rows = short_gate(branching.branches_in_triton)
    assert first(rows).case.n_heads == 19
    assert unreached(running) == [(line_of(branching.__file__, "never runs in Triton"), 1)]


def test_lines_that_never_ran_are_listed_but_not_refusals():
    running, rows = short_gate(branching.has_a_dead_branch)
    assert not first(rows)
    assert unreached(running) == [(line_of(branching.__file__, "parts = k.split"), 2)]
    assert sys.gettrace() is None


def test_reading_a_condition_runs_none_of_the_kernels_code():
    assert not first(short_gate(branching.reads_a_property)[1])
    assert branching.Counting.reads == 0


def test_torch_compile_is_left_alone_and_no_line_is_said_to_be_missed():
    running, rows = short_gate(branching.uses_torch_compile)
    assert {row.verdict for row in rows} == {"pass"}
    assert not lines_never_run(running.traces())


@pytest.mark.integration
def test_the_command_reruns_a_steered_failure_and_reports_what_never_ran(tmp_path):
    flags = "check --device cpu --probe combinations --fwd-no-grad --kernel tests.gate.branching"
    done = cli(f"{flags}:has_three_conditions --format json", tmp_path, env=WITH_TESTS)
    rerun = json.loads(done.stdout)["causes"][0]["rerun"]
    assert done.code == 1 and "--case" in rerun
    assert cli(shlex.join(shlex.split(rerun)[1:]), tmp_path, env=WITH_TESTS).code == 1

    done = cli(f"{flags}:has_a_dead_branch", tmp_path, env=WITH_TESTS)
    assert done.code == 0 and re.search(r"never ran:\s+\S+branching.py:\d+-\d+", done.stdout)
