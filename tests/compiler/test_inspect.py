import importlib.metadata
import json
from pathlib import Path

import pytest

from tests.helpers import cli

SHAPE = "--batch 1 --n-heads 2 --seq-len 256 --d-head 64"
KERNELS = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"ROWS": 64}), triton.Config({"ROWS": 128})], key=[])
@triton.jit
def toy_kernel(q, k, out, n, ROWS: tl.constexpr):
    tile = tl.arange(0, ROWS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    keys = tl.arange(0, 32)[:, None] * 64 + tl.arange(0, 64)[None, :]
    queries, total = tl.load(q + tile), tl.zeros([ROWS], tl.float32)
    for start in range(0, n, 32):
        total += tl.sum(tl.exp2(tl.dot(queries, tl.load(k + start * 64 + keys).T)), 1)
    tl.store(out + tl.arange(0, ROWS), total)

def toy(q, k, v):
    assert q.is_cuda and torch.cuda.get_device_capability(q.device) >= (8, 0)
    length = int(torch.full((), k.shape[2], device=k.device))
    out = torch.empty_like(q)
    toy_kernel[lambda meta: (triton.cdiv(q.shape[2], meta["ROWS"]),)](q, k, out, length)
    return out

@triton.jit
def greedy_kernel(q, out, n):
    offsets = tl.arange(0, 8192)
    total = tl.zeros([8192], tl.float32)
    for _ in range(n):
        total = total * total + tl.load(q + offsets)
    tl.store(out + offsets, total)

def greedy(q, k, v):
    greedy_kernel[(1,)](q, v, 9, num_warps=1)
    return v

def too_wide(q, k, v):
    toy_kernel[(1, 70000)](q, k, v, 32)
    return v

@triton.jit
def broken_kernel(q):
    tl.store(q + tl.arange(0, 3), 0.0)

def broken(q, k, v):
    broken_kernel[(1,)](q)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    return tmp_path


@pytest.mark.slow
@pytest.mark.integration
def test_a_users_autotuned_kernel_on_two_architectures(folder):
    done = cli(
        f"inspect --kernel mine.py:toy --arch sm_90,sm80 {SHAPE} --json --dump ir --fail-on-spill",
        folder,
        env={"TRITON_INTERPRET": "1"},
    )
    assert done.code == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert [(k["arch"], k["config"]["ROWS"], k["grid"], k["tensor_core"]) for k in kernels] == [
        ("sm_90", 64, [4], "wgmma"),
        ("sm_90", 128, [2], "wgmma"),
        ("sm_80", 64, [4], "mma"),
        ("sm_80", 128, [2], "mma"),
    ]
    for kernel in kernels:
        (loop,) = kernel["loops"]
        assert loop["scores"] == kernel["config"]["ROWS"] * 32
        files = {Path(name).suffix: (folder / name).read_text() for name in kernel["files"]}
        assert set(files) == {".ttir", ".ttgir", ".llir", ".ptx", ".sass"}
        assert f"REG:{kernel['registers']} " in files[".sass"]


@pytest.mark.slow
@pytest.mark.integration
def test_spills_fail_the_gate(folder):
    done = cli(f"inspect --kernel mine.py:greedy {SHAPE} --fail-on-spill", folder)
    assert done.code == 1
    assert "greedy_kernel (w1 s3) spills" in done.stderr
    assert "compiler figures, not speed" in done.stdout


@pytest.mark.slow
@pytest.mark.integration
def test_each_backend_that_fails_says_why(folder):
    kernels = "--kernel mine.py:broken --kernel mine.py:too_wide --only broken,too_wide,aten"
    done = cli(f"inspect {kernels} {SHAPE} --first-config", folder)
    assert done.code == 3
    assert "range must be a power of 2" in done.stderr
    assert "toy_kernel cannot launch on sm_90: its grid (1, 70000)" in done.stderr
    assert "aten launches no Triton kernel" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch sm_42", "unknown architecture 'sm_42'"),
        ("--dump mine.py", "mine.py is a file"),
        ("--device cuda", "name the GPU with --arch"),
        pytest.param("--only sdpa", "sdpa launches no Triton kernel", marks=pytest.mark.slow),
    ],
)
def test_bad_requests(folder, flags, message):
    done = cli(f"inspect {flags}", folder)
    assert (done.code, done.stdout) == (2, "")
    assert message in done.stderr


LIBRARY = """
import torch, triton, triton.language as tl
from tritonbench_attn import register_backend

TILE = {9: 256, 10: 512}[torch.cuda.get_device_capability()[0]]  # as it is imported
IS_AMD = triton.runtime.driver.active.get_current_target().backend == "hip"

@triton.autotune([triton.Config({"TILE": 64 if IS_AMD else TILE})], key=[])
@triton.jit
def copy(source, out, TILE: tl.constexpr):
    tl.store(out + tl.arange(0, TILE), tl.load(source + tl.arange(0, TILE)))

@register_backend
def mine(q, k, v, *, kv_lens=None):
    assert torch.isfinite(q).all()
    out = torch.empty(q.shape, dtype=q.dtype, device="cuda")
    copy[(int(kv_lens.max()),)](q, out)
    return out
"""


@pytest.mark.slow
@pytest.mark.integration
def test_a_plugin_meets_each_gpu_as_it_is_imported_and_may_read_tensors(folder):
    (folder / "library.py").write_text(LIBRARY)
    flags = "--arch sm_90,sm_103,gfx950 --batch 2 --n-heads 2 --seq-len 64 --kv-lens 7,33 --json"
    done = cli(f"inspect --plugin library.py {flags}", folder)
    if importlib.metadata.version("triton").startswith("3.6."):  # it cannot disassemble sm_103
        assert done.code == 3 and "Install a newer triton" in done.stderr
        return
    assert done.code == 0, done.stderr
    found = [(k["backend"], k["arch"], k["config"], k["grid"]) for k in json.loads(done.stdout)]
    tiles = {"sm_90": 256, "sm_103": 512, "gfx950": 64}
    assert found == [("mine", arch, {"TILE": tile}, [33]) for arch, tile in tiles.items()]


@pytest.mark.slow
@pytest.mark.integration
def test_it_still_compiles_on_a_machine_that_can_have_no_virtual_gpu(folder):
    command = f"inspect --kernel mine.py:toy {SHAPE} --first-config --json"
    done = cli(command, folder, env={"CC": "no-such-compiler"})
    assert (done.code, len(json.loads(done.stdout))) == (0, 1)
    assert "needs a C compiler" in done.stderr
