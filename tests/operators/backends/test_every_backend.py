import subprocess
import sys

import pytest
import torch

from tests.operators.backends.families import backends_of
from tests.operators.backends.matrix import CASES, outcome
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.selection import unavailable_reason, unsupported_reasons
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn_operators.backends import xformers

CPU = torch.device("cpu")

START_UP = """
import sys, torch
torch.ones(1, requires_grad=True).sum().backward()
before = set(sys.modules)
import tritonbench_attn_operators.backends
from tritonbench_attn.backends.backend import BACKENDS
q = torch.ones(1, 2, 8, 16, requires_grad=True)
for name in ("aten", "sdpa"):
    for causal in (False, True):
        BACKENDS[name].function(q, q, q, causal=causal)(q, q, q).sum().backward()
print(*set(sys.modules) - before)
"""


@pytest.mark.slow
def test_the_baselines_import_no_compiler_and_no_library():
    done = subprocess.run([sys.executable, "-c", START_UP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tritonbench_attn_operators.backends.xformers" in done.stdout
    packages = {name.partition(".")[0] for name in done.stdout.split()}
    assert packages - sys.stdlib_module_names == {
        "msgspec",
        "tritonbench_attn",
        "tritonbench_attn_operators",
    }


@pytest.mark.parametrize(
    "library",
    ["flash_v2", "flash_v3", "flash_v4", "xformers", "flashinfer", "flash_mla", "vllm", "sglang"],
)
def test_a_librarys_entry_points_give_one_reason_on_the_cpu(library):
    names = [name for name in backends_of("softmax") if name.startswith(library)]
    (reason,) = {unavailable_reason(BACKENDS[name], CPU).text for name in names}
    assert "is not installed: pip install" in reason or reason.endswith("needs a CUDA GPU")


@pytest.mark.parametrize(("version", "is_refused"), [("3.8.0", False), ("3.10.0+git1", True)])
def test_splitk_is_refused_where_triton_has_no_block_pointers(monkeypatch, version, is_refused):
    monkeypatch.setattr(xformers, "_unavailable", lambda *_: None)
    monkeypatch.setattr("triton.__version__", version)
    reason = unavailable_reason(BACKENDS["xformers_splitk"], CPU)
    assert ("needs triton 3.8 or earlier" in str(reason)) == is_refused


@pytest.mark.parametrize("name", ["aten", "sdpa"])
def test_tensors_are_made_on_the_device_of_q(name):
    backend = BACKENDS[name]
    for case in CASES.values():
        if case.dropout or unsupported_reasons(backend, case, CPU):
            continue
        inputs = make_inputs(case, CPU)
        expected = Binding(backend, inputs).forward()
        with torch.device("meta"):
            found = Binding(backend, inputs).forward()
        assert torch.equal(found, expected), case.id


@pytest.mark.parametrize("name", ["aten", "sdpa"])
@pytest.mark.parametrize("case_name", ["head bias", "relative bias", "pages", "packed"])
def test_a_prepared_call_reads_new_values(name, case_name):
    inputs, later = (make_inputs(CASES[case_name], CPU, seed) for seed in (0, 1))
    binding = Binding(BACKENDS[name], inputs)
    binding.forward()
    inputs.overwrite(later)
    assert torch.equal(binding.forward(), Binding(BACKENDS[name], later).forward())


def test_the_matrix_can_fail():
    assert outcome(BACKENDS["sdpa"], CASES["causal"], causal=False).startswith("fail")
    assert outcome(BACKENDS["sdpa"], CASES["causal"], window="wide").startswith("error")
