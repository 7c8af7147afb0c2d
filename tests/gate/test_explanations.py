import dataclasses
import re
import shlex

import pytest

from tests.gate import faulty, honest
from tests.gate.running import first, gate, shrunk
from tritonbench_attn.cli import check
from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, shape
from tritonbench_attn.gate.rows import Rows
from tritonbench_attn.gate.shrink import shrink
from tritonbench_attn.gate.steps import GateJob
from tritonbench_attn.workloads.build import build_problems


def test_shrinking_finds_thresholds_and_the_features_that_matter():
    def fails(case):
        return case.seq_len_kv > 100 and case.seq_len > 2 and case.sinks and case.group_size > 1

    start = shape(heads=(6, 2), **MANY_FEATURES)
    assert shrink(start, fails) == Case(1, 2, 1, 3, 101, 16, 16, sinks=True)


def test_the_smallest_shape_shows_the_tile():
    row = shrunk(faulty.OneMaskBitOnATileEdge(), "causal")[0]
    smallest = Case.from_dict(row.accuracy["smallest"]["case"])
    assert (smallest.seq_len, smallest.seq_len_kv, smallest.causal) == (2, 257, True)
    assert "queries 2, keys 257" in row.accuracy["explanation"]


def test_the_map_shows_one_head_and_the_last_tile():
    def attention(q, k, v):
        out = honest.upcast(q, k, v).clone()
        out[:, 1:, 96:] = 0
        return out

    text = first(gate(attention, "features").rows()).accuracy["explanation"]
    assert re.search(r"seq 0 head 0 \|\.{64}\|", text)
    assert re.search(r"seq 0 head 1 \|\.{48}#{16}\|", text)
    assert re.search(r"worst: +out\[sequence 0, head 1, row (9[6-9]|1\d\d), column \d+\]", text)
    assert "features, which looks for" in text and "budget of" in text


@pytest.mark.slow
def test_every_trials_case_survives_the_trip_through_its_command():
    parser = Parser("check")
    check.add_arguments(parser)
    rows = Rows(GateJob("aten", CheckConfig(), ("--only", "aten")), "aten")
    for step in gate("aten").plan.steps:
        row = dataclasses.replace(
            rows.pending(step, step.case, step.mode), accuracy={"explanation": ""}
        )
        smaller = dataclasses.replace(step.case, d_head=16, d_head_v=16, scale=0.7)
        command = rows.with_smallest(row, step, smaller, ()).accuracy["smallest"]["repro"]
        workload = check.config_from(parser.parse(shlex.split(command))).workload
        assert [problem.case for problem in build_problems(workload, on_cpu=True)] == [smaller]
