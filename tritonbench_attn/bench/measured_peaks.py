"""Peaks for a device that has no datasheet here."""

import psutil
import torch

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.bench.peaks import Peaks
from tritonbench_attn.bench.timers import WallTimer
from tritonbench_attn.hardware.devices import TorchDevice
from tritonbench_attn.hardware.interface import Call


def measure_peaks(device: TorchDevice, dtypes: set[str], *, thorough: bool = False) -> Peaks:
    """Takes the best of a few matmuls and copies. A CPU's are small, as every run pays.

    `thorough` takes seconds, and uses every core, as a verdict then rests on it.
    """
    if not thorough:
        return _measure(device, dtypes, cpu_side=384, cpu_tries=5)
    threads = torch.get_num_threads()
    try:
        found = []
        for count in {threads, psutil.cpu_count(logical=False) or threads}:
            torch.set_num_threads(count)
            found.append(_measure(device, {"bf16", "fp16", "fp32"}, cpu_side=1024, cpu_tries=20))
    finally:
        torch.set_num_threads(threads)
    return max(found, key=lambda peaks: max(peaks.tflops.values()))


def _measure(device: TorchDevice, dtypes: set[str], *, cpu_side: int, cpu_tries: int) -> Peaks:
    where = device.torch_device
    on_cpu = where.type == "cpu"
    side, copied, tries = (cpu_side, 1 << 24, cpu_tries) if on_cpu else (4096, 1 << 28, 20)

    def best_ms(call: Call) -> float:
        timer = WallTimer(device, call, cold=False)
        return min(timer.sample().ms for _ in range(tries))

    def matmul_tflops(dtype: str, n: int) -> float:
        square = torch.ones(n, n, dtype=TORCH_DTYPES[dtype], device=where)
        return 2 * n**3 / best_ms(lambda: square @ square) / 1e9

    def peak(dtype: str) -> float:
        # A CPU without 16-bit units is slow at them, and kernels convert to fp32 instead.
        if on_cpu and (dtype == "fp32" or matmul_tflops(dtype, 64) < fp32 / 10):
            return fp32
        return max(fp32, matmul_tflops(dtype, side))

    fp32 = matmul_tflops("fp32", side)
    source, target = torch.ones(2, copied // 4, device=where)
    gbps = 2 * copied / best_ms(lambda: target.copy_(source)) / 1e6
    # torch has no plain fp8 matmul. bf16's peak still tells an impossible speed in fp8.
    measurable = {"bf16" if dtype == "fp8" else dtype for dtype in dtypes}
    return Peaks("measured", {dtype: peak(dtype) for dtype in sorted(measurable)}, gbps)
