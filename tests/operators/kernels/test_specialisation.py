"""Calls that differ only in what no loop depends on must share their compiled kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.operators.kernels.judging import case
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs

# Each size is 1, a multiple of 16 and neither, which Triton would tell apart.
SIZES = [{"seq_len": q, "seq_len_kv": k} for q, k in ((1, 16), (16, 1), (3, 7), (7, 33))]
HEADS = [{"batch": n, "n_heads": n} for n in (1, 3, 16)]
SWITCHES = [{"causal": True}, {"sinks": True}, {"scale": 1.0}]
DIMS = [{"d_head": dim, "seq_len": 3} for dim in (40, 48, 64)]
WINDOWS = [{"window": (n, n)} for n in (0, 1, 3, 16)]
CACHE = {"batch": 2, "kv_lens": (5, 9)}
PACKED = CACHE | {"seq_len": 3, "q_lens": (1, 3)}
RAGGED = [CACHE, CACHE | {"seq_len_kv": 32}, PACKED, PACKED | {"seq_len": 16, "q_lens": (16, 16)}]
# Strides of 40 columns are multiples of 16 elements at some lengths and not at others.
NARROW = [size | {"d_head": 40, "kv_lens": (1,)} for size in SIZES]
FAMILIES = {"dense": SIZES + HEADS + SWITCHES, "windows": WINDOWS, "ragged": RAGGED, "40": NARROW}
SPLIT = [{"seq_len": 1, "seq_len_kv": keys, "n_heads": n} for keys, n in ((384, 1), (513, 2))]
# By backend and family: the cases, and how many kernels one call launches.
SHARING = {
    **{f"triton_flash {name}": (cases, 3) for name, cases in FAMILIES.items()},
    **{f"triton_flash_tma {name}": (cases, 3) for name, cases in FAMILIES.items()},
    **{f"triton_decode {name}": (cases, 1) for name, cases in FAMILIES.items()},
    "triton_flash dims": (DIMS, 3),
    "triton_flash_tma dims": (DIMS, 3),
    "triton_decode splits": (SPLIT, 2),
}


def compiles(name, cases):
    from benchmarks.gate_compiles import cache_keys

    backend = BACKENDS[name]
    with cache_keys() as keys:
        for fields in cases:
            inputs = make_inputs(case(**{"seq_len": 9, "seq_len_kv": 20} | fields), "cpu")
            learnable = () if backend.fwd_only else inputs.learnable
            Binding(backend, inputs, learnable).run(backward=bool(learnable))
            Binding(backend, inputs, return_lse=True).run(backward=False)
    return len(keys)


@pytest.mark.slow
def test_lengths_strides_and_switches_compile_nothing_new():
    pytest.importorskip("triton")
    done = subprocess.run(  # A process that interprets Triton has no cache keys.
        [sys.executable, "-m", "tests.operators.kernels.test_specialisation"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {name: kernels for name, (_, kernels) in SHARING.items()}


if __name__ == "__main__":
    counts = {name: compiles(name.split()[0], cases) for name, (cases, _) in SHARING.items()}
    print(json.dumps(counts))
