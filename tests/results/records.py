"""Builds rows and results files for the tests of whatever reads them."""

import json
import random
import statistics

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.results.row import Row

GPU = {
    "device": "cuda:0",
    "device_type": "cuda",
    "device_name": "Test GPU",
    "driver": "1.0",
    "versions": {"torch": "2.11.0", "triton": "3.6.0"},
}
CPU = {"device": "cpu", "device_type": "cpu", "device_name": "Test CPU", "cpu_threads": 2}
HOSTILE = (
    '=cmd|"/c calc"!A1 </script><img src=x onerror="window.pwned=1"> *b* `c` ]]> \x1b[2J\x00\nend'
)


def row(backend="sdpa", ms=1.0, *, length=128, verdict="pass", spread=0.002, seed=0, **fields):
    """A timed row whose samples scatter by `spread` around `ms`; untimed if `ms` is None."""
    case = fields.pop("case", None) or Case.of(batch=1, n_heads=2, seq_len=length, d_head=64)
    made = {"op": "flash_attention", "mode": "fwd", "case_id": case.id, "flops": 512 * length**2}
    if fields.get("status", "ok") == "ok":
        made["accuracy"] = {"verdict": verdict}
        if ms is not None:
            draw = random.Random(seed).gauss
            noise = [2.718 ** draw(0, spread) for _ in range(21)]
            made["samples_ms"] = [ms * n / statistics.median(noise) for n in noise]
            made["latency_ms"] = ms
    else:
        made["reason"] = "a reason"
    return Row(backend=backend, case=case, **made | fields)


def write(path, rows, environment=GPU, **header):
    first = {"kind": "run", "schema": 1, "command": ["run"], "environment": environment} | header
    records = [first, *(r.to_dict() if isinstance(r, Row) else r for r in rows)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
