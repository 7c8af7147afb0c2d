"""Every adapter on a CUDA device. On a virtual one, machine code is reached but does not run."""

import dataclasses

import pytest
import torch

from tests.helpers import VIRTUAL_ARCH
from tests.operators.backends.families import backends_of
from tests.operators.backends.matrix import (
    ALL_CASES,
    CASES,
    KNOWN_FAILURES,
    before_triton_3_9,
    faults,
    outcome,
    outcomes,
    unproven_claims,
)
from tritonbench_attn.backends.backend import BACKENDS, collect_details
from tritonbench_attn.backends.selection import unavailable_reason
from tritonbench_attn.errors import MachineCodeError
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
virtual_only = pytest.mark.skipif(not VIRTUAL_ARCH, reason="it is about the virtual GPU")

GPU = torch.device("cuda", 0)
NO_MACHINE_CODE = (
    *("aten", "sdpa_math", "flex_attention", "xformers_splitk"),
    *("triton_flash", "triton_flash_tma", "triton_decode"),
)
PUBLISHED = ("vllm_unified", "sglang_decode")  # Triton kernels, which tests/published runs
FUSED_SDPA = ("sdpa", "sdpa_flash", "sdpa_efficient", "sdpa_cudnn")
# What an adapter can pass on, and its CUDA kernel refuses. Every other claim must run.
REFUSED = {
    "sdpa_flash": {"window", "chunk_size", "alibi_slopes", "bias", "relative_bias", "mask"},
    "sdpa_cudnn": {"bias", "relative_bias"},
    # On some GPUs only.
    **{name: {"key_indices"} for name in ("flash_v4", "flash_v4_kvcache")},
    "flashinfer_mla": {"k_descale", "v_descale"},
}


def assert_right_and_proven(name, found):
    wrong = faults(found, allowed=("pass", "imprecise", "skipped"))
    assert {c: said for c, said in wrong.items() if c not in KNOWN_FAILURES.get(name, ())} == {}
    assert unproven_claims(BACKENDS[name], found) - REFUSED.get(name, set()) == set()


def cases_for(name):
    if name == "sdpa_efficient" and torch.__version__ < "2.12":  # it took no grouped heads
        return {key: dataclasses.replace(c, n_heads_kv=c.n_heads) for key, c in CASES.items()}
    return CASES if name in (*NO_MACHINE_CODE, *FUSED_SDPA) else ALL_CASES


def marked(name):
    marks = [] if name in NO_MACHINE_CODE else [pytest.mark.gpu]
    marks += [before_triton_3_9] * (name == "xformers_splitk")
    marks += [pytest.mark.exhaustive] * (name == "flex_attention")  # it compiles for each case
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", list(map(marked, backends_of("softmax"))))
def test_it_is_right_and_runs_all_that_it_claims(name):
    reason = unavailable_reason(BACKENDS[name], GPU)
    if reason and not VIRTUAL_ARCH and name not in FUSED_SDPA:
        pytest.skip(reason.text)
    assert_right_and_proven(name, outcomes(BACKENDS[name], GPU, cases_for(name)))


def test_flex_runs_the_gpu_kernels_that_inductor_writes():
    long_enough = dataclasses.replace(CASES["causal"], batch=1, seq_len=130, seq_len_kv=130)
    assert outcome(BACKENDS["flex_attention"], long_enough, GPU) == "pass"


@virtual_only
@pytest.mark.parametrize(
    "name", sorted(set(backends_of("softmax")) - {*NO_MACHINE_CODE, *PUBLISHED})
)
def test_machine_code_is_skipped_with_that_reason(name):
    assert "machine code" in unavailable_reason(BACKENDS[name], GPU).text


@virtual_only
@pytest.mark.parametrize("name", FUSED_SDPA)
def test_torch_takes_each_claim_as_far_as_the_kernel_that_the_row_names(name):
    backend, found = dataclasses.replace(BACKENDS[name], unavailable=None), {}
    for case_name, case in cases_for(name).items():
        with collect_details() as details:
            found[case_name] = said = outcome(backend, case, GPU)
        if MachineCodeError.obstacle in said:
            assert any(kernel in said for kernel in details["kernel"].split("+")), case_name
            found[case_name] = "pass"
    assert_right_and_proven(name, found)


@virtual_only
def test_fewer_causal_queries_reach_the_flash_kernel_with_no_mask():
    with collect_details() as details:
        binding = Binding(BACKENDS["sdpa"], make_inputs(CASES["fewer queries"], GPU))
    assert details["kernel"] == "flash"
    with pytest.raises(MachineCodeError, match="_scaled_dot_product_flash_attention"):
        binding.run(backward=False)


def test_xformers_is_unavailable_if_its_extension_did_not_load(monkeypatch):
    splitk = BACKENDS["xformers_splitk"]
    if reason := unavailable_reason(splitk, GPU):
        assert not VIRTUAL_ARCH or "triton 3.8" in reason
        pytest.skip(reason.text)
    monkeypatch.setattr("xformers.ops.fmha.common._built_with_cuda", False)
    reason = unavailable_reason(splitk, GPU).text
    assert "refuses every call" in reason and "nvidia-cuda-runtime-cu12" in reason
