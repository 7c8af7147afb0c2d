"""Holds what the compiler makes of our kernels against regression. It needs no GPU."""

import json

import pytest

from tests.helpers import cli, expected_to_fail_from

pytestmark = [pytest.mark.slow, pytest.mark.integration]

# Triton's fused-attention tutorial (December 2025), causal fp16, at its best configuration on
# triton 3.6.0: (spill bytes, instructions per score). A backward adds its two loops.
BASELINE = {
    ("sm_90", 64): {"fwd": (0, 8.0), "bwd": (0, 17.5)},
    ("sm_90", 128): {"fwd": (0, 7.7), "bwd": (0, 28.7)},
    ("sm_80", 64): {"fwd": (0, 11.9), "bwd": (44, 26.2)},
    ("sm_80", 128): {"fwd": (0, 17.5), "bwd": (400, 57.3)},
}
TUNED_BEFORE_3_9 = expected_to_fail_from(
    "triton", (3, 9), "the tiles are tuned for 3.6 and 3.8: see benchmarks/README.md", strict=False
)
ARCHITECTURES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
WITH_TMA = ["sm_90", "sm_100", "sm_120"]
EVERY_FEATURE = "--causal --window-size=512,0 --softcap 30 --alibi --sinks"
DECODE = "--only triton_decode --op decoding_attention --batch 2 --n-heads 64"
DEEPSEEK = "--n-heads 128 --n-heads-kv 1 --d-head 576 --d-head-v 512 --v-from-k"


def compiled(flags, folder):
    done = cli(f"inspect --json {flags}", folder, timeout=3600)
    assert done.code == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert kernels
    misfits = [k for k in kernels if k["cannot_launch"]]
    assert [(k["kernel"], k["arch"], k["case_id"], k["cannot_launch"]) for k in misfits] == []
    return kernels


def assert_lean(kernels, arch, dim):
    for direction in {kernel["pass"] for kernel in kernels}:
        most_spill, most_per_score = BASELINE[arch, dim][direction]
        members = [kernel for kernel in kernels if kernel["pass"] == direction]
        defaults = [kernel for kernel in members if kernel["first_config"]]
        assert len(defaults) == (2 if direction == "bwd" else 1)
        assert sum(kernel["instructions_per_score"] for kernel in defaults) <= most_per_score
        assert max(kernel["spill_bytes"] for kernel in members) <= most_spill
    if arch == "sm_90":
        assert {(k["tensor_core"], k["wgmma_serialised"]) for k in kernels} == {("wgmma", False)}
        assert all(kernel["tma_instructions"] for kernel in kernels)


@TUNED_BEFORE_3_9
@pytest.mark.parametrize(("arch", "dim"), BASELINE)
@pytest.mark.parametrize(
    "variant",
    [
        "--dtype fp16 --causal",
        pytest.param("--dtype bf16 --causal", marks=pytest.mark.exhaustive),
    ],
)
def test_flash_is_as_lean_as_the_tutorial(tmp_path, arch, dim, variant):
    flags = f"--only triton_flash --arch {arch} --d-head {dim} --bwd {variant}"
    assert_lean(compiled(flags, tmp_path), arch, dim)


@TUNED_BEFORE_3_9
@pytest.mark.parametrize("dim", [64, 128])
def test_the_persistent_forward_is_as_lean_as_the_tutorial(tmp_path, dim):
    flags = f"--only triton_flash_tma --arch sm_90 --d-head {dim} --causal"
    assert_lean(compiled(flags, tmp_path), "sm_90", dim)


@pytest.mark.parametrize(
    "flags",
    [
        f"--only triton_flash --arch sm_89,gfx942 --d-head 80 --bwd {EVERY_FEATURE}",
        "--only triton_flash_tma --arch sm_100,sm_120 --d-head 128 --dtype fp8 --causal",
        f"{DECODE} --arch sm_90,gfx942 --page-size 16",
    ],
)
def test_a_sample_of_other_targets_fits(tmp_path, flags):
    kernels = compiled(f"{flags} --first-config", tmp_path)
    assert all(k["tensor_core"] for k in kernels if k["kernel"] != "decode_merge")


def served(flags, folder):
    flags = f"--only triton_decode --op decoding_attention --batch 2 --arch sm_90 {flags}"
    return compiled(f"{flags} --first-config", folder)


def assert_no_spill(kernels):
    assert [
        (k["kernel"], k["case_id"], k["spill_bytes"]) for k in kernels if k["spill_bytes"]
    ] == []


@TUNED_BEFORE_3_9
def test_latent_attention_holds_one_unpadded_tile_of_k_and_none_of_v(tmp_path):
    kernels = served(f"{DEEPSEEK} --page-size 64", tmp_path)
    assert_no_spill(kernels)
    (split,) = (kernel for kernel in kernels if kernel["kernel"] == "decode_split")
    rows = split["config"]["BLOCK_M"] + split["config"]["BLOCK_N"]
    assert split["shared_bytes"] < 1.1 * rows * 576 * 2


@TUNED_BEFORE_3_9
@pytest.mark.parametrize(
    "flags",
    [
        f"{DEEPSEEK} --page-size 64 --kv-dtype fp8 --top-k 2048",
        *(
            pytest.param(f"{flags} --page-size 0,16", marks=pytest.mark.exhaustive)
            for flags in (
                DEEPSEEK,
                f"{DEEPSEEK} --kv-dtype fp8,int8",
                f"{DEEPSEEK} --top-k 2048",
                f"{DEEPSEEK} --top-k 2048 --kv-dtype fp8",
                "--n-heads 8,64 --kv-dtype fp8,int8",
                "--n-heads 8,64 --top-k 2048",
                "--n-heads 8 --tree 2,2",
                f"--n-heads 8 --tree 2,2 --chunk-size 1024 {EVERY_FEATURE}",
                f"--n-heads 64 --tree 2,2 --top-k 2048 --kv-dtype fp8 {EVERY_FEATURE}",
            )
        ),
    ],
)
def test_the_serving_features_do_not_spill(tmp_path, flags):
    assert_no_spill(served(flags, tmp_path))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_flash_configuration_fits(tmp_path, arch):
    flags = "--only triton_flash --d-head 64,128,256 --dtype fp16 --causal --bwd"
    compiled(f"{flags} --arch {arch}", tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arches", "flags"),
    [
        (ARCHITECTURES, f"{DECODE} --d-head 128,256 --page-size 16"),
        (ARCHITECTURES, f"{DECODE} --d-head 576 --d-head-v 512"),
        (ARCHITECTURES, f"{DECODE} --d-head 576 --d-head-v 512 --v-from-k --top-k 2048"),
        (ARCHITECTURES, f"{DECODE} --kv-dtype fp8,int8 --page-size 16"),
        (WITH_TMA, "--only triton_flash_tma --d-head 64,128,256 --dtype bf16,fp8 --causal"),
        # A cache's lengths rule descriptors out.
        (["sm_90", "sm_100"], "--only triton_flash --d-head 64,128,256 --kv-lens 9,4096 --bwd"),
        # Every GPU has the same fp32 tiles, and these two have the least shared memory.
        (["sm_89", "gfx942"], "--only triton_flash --d-head 128,256 --dtype fp32 --bwd"),
        (["sm_89", "gfx942"], f"{DECODE} --d-head 576 --d-head-v 512 --dtype fp32"),
    ],
    ids=["decode", "latent", "top-k", "quantised", "persistent", "pointers", "fp32", "latent fp32"],
)
def test_every_other_configuration_fits(tmp_path, arches, flags):
    compiled(f"{flags} --arch {','.join(arches)}", tmp_path)
