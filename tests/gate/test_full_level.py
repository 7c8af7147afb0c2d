import pytest
import torch

from tests.gate import honest
from tests.gate.running import first, gate, problems_with

pytestmark = pytest.mark.slow


def test_the_full_level_adds_probes_and_runs_every_dtype():
    default, full = (gate(honest.upcast, level=level).plan.steps for level in ("default", "full"))
    assert {s.probe for s in full} - {s.probe for s in default} == {"compile"}
    assert {(s.probe, s.case) for s in default} < {(s.probe, s.case) for s in full}


def test_a_branch_for_the_compiler_is_checked():
    def attention(q, k, v, *, causal=False):
        return honest.upcast(q, k, v, causal=causal and not torch.compiler.is_compiling())

    assert not problems_with(gate(honest.upcast, "compile", trial=1).rows())
    assert "under torch.compile" in first(gate(attention, "compile").rows()).accuracy["summary"]
