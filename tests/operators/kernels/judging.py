"""Runs one of our kernels on a case and holds it to the project's own error budget."""

import pytest
import torch

from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.launches.launch_log import LaunchLog, recording
from tritonbench_attn_operators.backends import triton_kernels  # noqa: F401

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def case(**fields):
    return Case.of(**{"batch": 1, "n_heads": 2, "seq_len": 150, "d_head": 32} | fields)


def inputs_for(**fields):
    return make_inputs(case(**fields), DEVICE)


def assert_passes(name, inputs, *, prepare=lambda inputs: inputs):
    """Every output and gradient is within budget. `prepare` may relay the kernel's copy."""
    backend = BACKENDS[name]
    if reason := backend.unavailable(DEVICE):
        pytest.skip(reason.text)
    learnable = () if backend.fwd_only else inputs.learnable
    binding = Binding(backend, prepare(inputs.clone()), learnable, return_lse=True)
    with recording(LaunchLog(poisons=lambda line: True)) as log:
        answer = binding.run(backward=bool(learnable))
    assert log.race is None
    findings = Oracle(inputs, backward=bool(learnable)).judge(answer)
    assert [f.summary for f in findings if f.verdict != "pass"] == []
    return answer
