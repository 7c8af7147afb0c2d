"""Each optional library, on the virtual GPU. A missing library fails: it never skips."""

import pytest

from tests.helpers import cli
from tests.operators.backends.compile_flash_v4 import flash_v4_outcomes
from tests.operators.backends.matrix import (
    STAND_INS,
    before_triton_3_9,
    faults,
    flash_v2_in_triton,
    outcomes_with,
    passed,
    unproven_claims,
)
from tritonbench_attn.backends.backend import BACKENDS

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def assert_right_and_proven(by_backend, but=frozenset()):
    for name, found in by_backend.items():
        assert faults(found) == {}, name
        assert unproven_claims(BACKENDS[name], found) == but, name
        assert not [said for said in found.values() if "refuses" in said], name


def test_the_python_of_xformers_cutlass_kernel():
    assert_right_and_proven(outcomes_with("xformers_cutlass_plugin.py", "xformers"))


@before_triton_3_9
def test_flash_attn_2_real_triton_kernels():
    names = ("flash_v2", "flash_v2_varlen", "flash_v2_kvcache")
    found = outcomes_with(None, *names, **flash_v2_in_triton())
    dense, varlen, cached = found.values()
    assert faults(dense) == {}
    ignored = {"window", "softcap"}
    assert unproven_claims(BACKENDS["flash_v2"], dense) == ignored
    assert unproven_claims(BACKENDS["flash_v2_varlen"], varlen) == ignored
    assert dense["softcap"] == "skipped: flash-attn 2's Triton backend silently ignores softcap"
    assert cached["pages"] == "skipped: flash-attn 2's Triton backend silently ignores pages"

    # Faults of the library, listed in operators/backends/README.md.
    assert list(faults(varlen)) == ["packed, empty late"]
    assert "out-of-bounds store through argument `LSE`" in varlen["packed, empty late"]
    assert cached["decode, whole tiles"] == "pass"
    assert "NaN" in cached["decode"]


def test_the_python_of_flash_attn_2_and_3_and_of_varlen_attn():
    names = [name for name in BACKENDS if name.startswith(("flash_v2", "flash_v3"))]
    found = outcomes_with("flash_plugin.py", *names, "torch_varlen")
    assert_right_and_proven(found)
    for name, case_name in [
        ("flash_v2", "v is k"),
        ("flash_v2_kvcache", "v is k, in pages"),
        ("flash_v3", "latent, dense"),
        ("flash_v3_varlen", "latent, packed"),
        ("flash_v3_kvcache", "latent, mixed"),
    ]:
        assert found[name][case_name] == "pass", name


def test_flash_attn_and_varlen_attn_get_only_the_strides_that_they_take(tmp_path):
    names = [name for name in BACKENDS if name.startswith(("flash_v2", "flash_v3", "torch_varlen"))]
    flags = f"--arch sm_90 --probe strides --dtype bf16 --only {','.join(names)}"
    done = cli(f"check --plugin {STAND_INS / 'flash_plugin.py'} {flags}", tmp_path)
    assert done.code == 0, done.stdout + done.stderr


@pytest.mark.exhaustive
def test_the_python_of_flashinfer():
    # The stand-ins have the signatures of the kernels that it picks before sm_90.
    assert_right_and_proven(outcomes_with("flashinfer_plugin.py", "flashinfer", TEST_ARCH="sm_80"))


@pytest.mark.exhaustive
def test_the_python_of_flashinfers_latent_wrapper():
    assert_right_and_proven(
        outcomes_with("flashinfer_plugin.py", "flashinfer_mla", TEST_ARCH="sm_90")
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("arch", "has_dense_kernel"), [("sm_90", True), ("sm_100", False)])
def test_the_python_of_flash_mla(arch, has_dense_kernel):
    found = outcomes_with("flash_mla_plugin.py", "flash_mla", TEST_ARCH=arch)
    assert_right_and_proven(found)
    dense = {"latent", "latent, large pages", "latent, no pages", "latent, dense"}
    assert (dense <= passed(found["flash_mla"])) == has_dense_kernel


@pytest.mark.exhaustive
def test_flash_attn_4_compiles_for_an_h100():
    assert_right_and_proven(flash_v4_outcomes(90, "matrix"), but={"key_indices"})


@pytest.mark.exhaustive
def test_flash_attn_4_compiles_its_latent_kernels_for_a_b200():
    dense, cached = flash_v4_outcomes(100, "latent").values()
    assert faults(dense) == faults(cached) == {}
    assert passed(dense) == {"latent, dense", "latent, packed", "sparse latent, dense"}
    assert passed(cached) >= {"latent", "latent, mixed", "sparse latent", "sparse latent, mixed"}
