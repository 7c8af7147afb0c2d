"""Our timers beside `triton.testing.do_bench`, on the same attention calls.

They should agree on a long kernel. On a short one do_bench also counts the host's delays, and
the writing back of the lines that its flush leaves dirty, which shows most in the decode. With no
GPU only the wall clock can run, and it is set beside `timeit`.
"""

import statistics
import sys
import timeit
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch.nn.functional import scaled_dot_product_attention

from tritonbench_attn.bench.timers import make_timer
from tritonbench_attn.config import TIMERS
from tritonbench_attn.hardware.devices import Gpu, open_device
from tritonbench_attn.hardware.environment import device_name
from tritonbench_attn.hardware.interface import Call

MAX_GAP = 0.10  # on the longest kernel, on a GPU


def their_ms(call: Call, on_gpu: bool) -> float:
    if not on_gpu:
        return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=30))
    from triton.testing import do_bench

    return float(do_bench(call, warmup=200, rep=200, return_mode="median"))


def calls(device: torch.device) -> dict[str, Call]:
    """The longest comes last."""

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    on_gpu, sdpa = device.type != "cpu", scaled_dot_product_attention
    k, v = randn(2, 16, 1, 4096 if on_gpu else 64, 128)
    found: dict[str, Call] = {"decode": partial(sdpa, randn(16, 8, 1, 128), k, v, enable_gqa=True)}
    for length in (128, 1024, 8192) if on_gpu else (32, 128):
        q, k, v = randn(3, 4, 16, length, 128) if on_gpu else randn(3, 1, 2, length, 64)
        found[f"prefill of {length}"] = partial(sdpa, q, k, v, is_causal=True)
    return found


def main() -> int:
    device = open_device(None)
    on_gpu = isinstance(device, Gpu)
    timers = list(TIMERS) if on_gpu else ["wall"]
    if isinstance(device, Gpu) and device.torch_device.type == "cuda":
        device.leave_default_stream()
    elif on_gpu:
        timers.remove("cudagraph")
    table = []
    for title, call in calls(device.torch_device).items():
        line: list[Any] = [title, their_ms(call, on_gpu)]
        for name in timers:
            timer = make_timer(name, device, call, cold=True)
            line.append(statistics.median(timer.sample().ms for _ in range(30)))
        table.append(line)
    print(f"Milliseconds on {device_name(device.torch_device)}{'' if on_gpu else ', a CPU'}")
    print(tabulate(table, ["call", "do_bench" if on_gpu else "timeit", *timers]))
    _, theirs, *ours = table[-1]
    return int(on_gpu and any(abs(ms / theirs - 1) > MAX_GAP for ms in ours))


if __name__ == "__main__":
    sys.exit(main())
