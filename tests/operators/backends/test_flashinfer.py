import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import ROOT
from tests.operators.backends.matrix import STAND_INS, cache, case, faults, passed, unproven_claims
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.selection import unavailable_reason
from tritonbench_attn_operators.backends import flashinfer

GPU = torch.device("cuda")
FLASHINFER = BACKENDS["flashinfer"]
BLOCKS = BACKENDS["flashinfer_blocks"]
OVER_ITS_REAL_PYTHON = """
import json, os, sys
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.launches.targets import TARGETS

virtual_gpu.install(TARGETS["sm_80"])
import torch
from tests.operators.backends import matrix
from tests.operators.backends.matrix import cache, case, packed
from tritonbench_attn.backends.backend import BACKENDS, collect_details
from tritonbench_attn.user_code.loading import load_module
from tritonbench_attn.backends.selection import unavailable_reason

matrix.load_installed_plugins()
load_module(sys.argv[1])
backend, found, left = BACKENDS["flashinfer"], {}, {"window": (5, -1)}
for name, each in {
    "dense": case(**left),
    "packed": packed((35, 7), (35, 9), **left),
    "paged": cache(3, (70, 300), page_size=16, **left),
    "causal": case(causal=True, **left),
    "decode": cache(1, (70, 300), **left),
    "grouped decode": cache(1, (70, 300), n_heads=8, **left),
}.items():
    with collect_details() as details:
        said = matrix.outcome(backend, each, "cuda:0")
    found[name] = [said, details["kernel"], details.get("split_kv")]
os.environ["FLASHINFER_NVCC"] = "no-such-nvcc"
print(json.dumps([found, str(unavailable_reason(backend, torch.device("cuda")))]))
"""
BLOCKS_OVER_ITS_REAL_PYTHON = """
import json, sys
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.launches.targets import TARGETS

virtual_gpu.install(TARGETS["sm_80"])
from tests.operators.backends import matrix
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.user_code.loading import load_module

matrix.load_installed_plugins()
load_module(sys.argv[1])
cases = {name: each for name, each in matrix.ALL_CASES.items() if each.block_size}
usual = matrix.outcomes(BACKENDS["flashinfer_blocks"], "cuda:0", cases)
with matrix.awkward_tables():
    awkward = matrix.outcomes(BACKENDS["flashinfer_blocks"], "cuda:0", cases)
print(json.dumps([usual, awkward]))
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """FlashInfer imports, with no toolkit. This is the folder of its downloaded kernels."""
    paths = SimpleNamespace(FLASHINFER_AOT_DIR=tmp_path / "aot")
    paths.FLASHINFER_AOT_DIRS = (paths.FLASHINFER_AOT_DIR, tmp_path / "wheel")
    library = SimpleNamespace(jit=SimpleNamespace(env=paths))
    monkeypatch.setattr(flashinfer.LIBRARY, "unavailable", lambda device: None)
    monkeypatch.setattr(flashinfer.LIBRARY, "load", lambda: library)
    monkeypatch.delenv("FLASHINFER_NVCC", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return tmp_path / "wheel"


def test_downloaded_kernels_make_it_available(kernels):
    assert "flashinfer download-kernels" in unavailable_reason(FLASHINFER, GPU).text
    (kernels / "batch_prefill").mkdir(parents=True)
    assert unavailable_reason(FLASHINFER, GPU) is None


@pytest.mark.parametrize(
    ("variable", "path"),
    [("CUDA_HOME", "."), ("CUDA_PATH", "."), ("PATH", "bin"), ("FLASHINFER_NVCC", "bin/nvcc")],
)
def test_nvcc_makes_it_available(kernels, tmp_path, monkeypatch, variable, path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / path))
    assert unavailable_reason(FLASHINFER, GPU) is None


@pytest.mark.parametrize(
    ("capability", "dtype", "reasons"),
    [((7, 5), "bf16", ["bf16 needs sm_80 or later"]), ((7, 5), "fp16", []), ((8, 0), "bf16", [])],
)
def test_bf16_is_skipped_where_it_would_trap(monkeypatch, capability, dtype, reasons):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert list(FLASHINFER.why_not(case(dtype=dtype), GPU)) == reasons


@pytest.mark.exhaustive
def test_its_kernel_is_named_and_only_an_open_window_is_left_unsplit():
    program = [sys.executable, "-c", OVER_ITS_REAL_PYTHON, STAND_INS / "flashinfer_plugin.py"]
    done = subprocess.run(program, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found, without_nvcc = json.loads(done.stdout.splitlines()[-1])
    assert found == {
        **{name: ["pass", "fa2", "off"] for name in ("dense", "packed", "paged")},
        **{name: ["pass", "fa2", None] for name in ("causal", "decode", "grouped decode")},
    }
    assert "no kernels and no nvcc" in without_nvcc


@pytest.mark.parametrize(
    ("sparse", "advice"),
    [
        (case(block_size=16), "use --block-sharing group"),
        (case(block_size=16, n_heads_kv=4, causal=True, seq_len_kv=40), "corners of the blocks"),
        (case(block_size=16, n_heads_kv=4, causal=True, seq_len_kv=19), "corners of the blocks"),
        (cache(2, (18, 34), block_size=16, n_heads_kv=4, causal=True), "corners of the blocks"),
    ],
)
def test_a_block_mask_that_it_cannot_follow_is_declined(sparse, advice):
    (said,) = BLOCKS.why_not(sparse, torch.device("cpu"))
    assert advice in said


@pytest.mark.exhaustive
def test_the_python_of_its_block_sparse_wrapper():
    plugin = STAND_INS / "flashinfer_plugin.py"
    program = [sys.executable, "-c", BLOCKS_OVER_ITS_REAL_PYTHON, plugin]
    done = subprocess.run(program, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    usual, awkward = json.loads(done.stdout.splitlines()[-1])
    assert faults(usual) == faults(awkward) == {}
    assert unproven_claims(BLOCKS, usual) == set()
    always = {"odd blocks", "decode blocks", "blocks, ungrouped"}
    assert passed(usual) == always | {"causal blocks", "blocks after a prefix"}
    assert passed(awkward) >= always
    assert awkward["causal blocks"].endswith("every row must keep its diagonal block")
