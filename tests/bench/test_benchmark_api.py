import subprocess
import sys
from pathlib import Path

import pytest

from tests.gate import honest
from tests.helpers import user_environment
from tritonbench_attn import Case, UsageError, benchmark

CASE = Case.of(batch=1, n_heads=2, seq_len=32, d_head=32)
QUICK = {"device": "cpu", "warmup": 0, "rep": 1}
# A notebook runs each cell in __main__, and keeps its text in linecache alone.
NOTEBOOK = """
import linecache, sys
cell = sys.stdin.read()
linecache.cache["<cell>"] = (len(cell), None, cell.splitlines(True), "<cell>")
exec(compile(cell, "<cell>", "exec"))
"""
CELL = """
import torch, triton, triton.language as tl
from tritonbench_attn import benchmark, register_backend

@triton.jit
def doubled(x):
    return x * 2

@triton.autotune([triton.Config({"TILE": 32}), triton.Config({"TILE": 64})], key=[])
@triton.jit
def double(x, TILE: tl.constexpr):
    at = x + tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(at, doubled(tl.load(at)))

@register_backend(fwd_only=True)
def in_a_cell(q, k, v):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v / 2).contiguous()
    double[lambda meta: (out.numel() // meta["TILE"],)](out)
    return out

shape = {"batch": 1, "n_heads": 1, "seq_len": 16, "d_head": 16}
frame = benchmark(in_a_cell, device="cpu", mode=["fwd", "bwd"], **shape)
print(frame[["backend", "mode", "status", "verdict"]].fillna("-").values.tolist())
"""


@pytest.mark.slow
@pytest.mark.integration
def test_it_takes_functions_files_and_names_and_failures_are_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    factor = 2
    frame = benchmark(
        "sdpa",
        honest.upcast,
        lambda q, k, v: honest.upcast(q, k, v) * factor,
        f"{Path(__file__).with_name('kernels.py')}:honest",
        cases=[CASE],
        mode="bwd",
        **QUICK,
    ).set_index("backend")
    verdicts = {"sdpa": "pass", "Eager": "pass", "lambda": "fail", "honest": "pass"}
    assert frame["verdict"].to_dict() == verdicts
    assert set(frame["case_id"]) == {CASE.id} and set(frame["mode"]) == {"bwd"}
    assert frame["speedup"].isna().to_dict() == {name: name == "lambda" for name in verdicts}
    assert set(frame["baseline"].dropna()) == {"sdpa"}
    assert list(frame.index[frame["repro"].isna()]) == ["Eager", "lambda"]  # no file holds them
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.integration
def test_a_triton_kernel_from_a_notebooks_cell_keeps_its_declaration(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", NOTEBOOK],
        input=CELL,
        cwd=tmp_path,
        env=user_environment(),
        capture_output=True,
        text=True,
    )
    expected = [["in_a_cell", "fwd", "ok", "pass"], ["in_a_cell", "bwd", "skipped", "-"]]
    assert done.stdout.strip() == str(expected), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "flags", "message"),
    [
        ([3], {}, "not a int"),
        (["sdpa"], {"seq_length": 8}, "Did you mean --seq-len"),
        (["sdpa"], {"cases": [3]}, "expected an object"),
        (["sdpa"], {"cases": iter([])}, "cases is empty"),
        (["sdpa"], {"shapes": iter([])}, "shapes is empty"),
        (["sdpa"], {"dry_run": True}, "unrecognized argument '--dry-run'"),
        (["sdpa"], {"mode": "backward"}, "unknown mode"),
    ],
)
def test_bad_arguments_are_named(kernels, flags, message):
    with pytest.raises(UsageError, match=message):
        benchmark(*kernels, **flags)


@pytest.mark.slow
@pytest.mark.integration
def test_any_iterable_serves_as_a_list():
    cases = (Case.of(batch=1, n_heads=2, seq_len=n, d_head=32) for n in (24, 40))
    frame = benchmark("sdpa", cases=cases, mode=iter(["fwd_no_grad"]), **QUICK)
    assert list(frame["seq_len"]) == [24, 40] and set(frame["mode"]) == {"fwd_no_grad"}
