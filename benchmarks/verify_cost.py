"""What judging all of a large case's answer costs, in eager calls and in memory.

Each line is measured in a process of its own, on one thread of the CPU. The eager call is in fp32,
as a CPU without 16-bit units takes many times longer in bf16, which would flatter the result.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Callable

import psutil

MOST_EAGER_CALLS = 5
MOST_MEMORY = 3  # times the inputs and the answer
SIZES = ((2, 8, 4096), (20, 8, 4096), (1, 1, 16384))  # batch, heads and length


def seconds_and_peak(call: Callable[[], object]) -> tuple[float, int]:
    """The peak is that of the resident memory, above what it was before."""
    process, is_done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not is_done.wait(0.005):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    call()
    seconds = time.process_time() - started
    is_done.set()
    return seconds, max(readings) - readings[0]


def measure(batch: int, heads: int, length: int, backward: bool) -> bool:
    import torch

    from tritonbench_attn.backends.backend import BACKENDS
    from tritonbench_attn.backends.plugins import load_installed_plugins
    from tritonbench_attn.families.softmax.accuracy.examiner import Examiner
    from tritonbench_attn.families.softmax.accuracy.oracle import confined
    from tritonbench_attn.families.softmax.binding import Binding
    from tritonbench_attn.families.softmax.case import Case
    from tritonbench_attn.families.softmax.inputs import make_inputs
    from tritonbench_attn.verify.finding import worst_finding

    torch.set_num_threads(1)
    load_installed_plugins()
    case = Case.of(batch=batch, n_heads=heads, seq_len=length, d_head=64)
    inputs = confined(make_inputs(case, "cpu"))
    # In fp32 and then rounded, which is quick on any CPU and as precise as a fused kernel.
    wide = inputs.with_tensors(
        grad_out=inputs.grad_out.float(), **{n: t.float() for n, t in inputs.tensors.items()}
    )
    binding = Binding(BACKENDS["sdpa_flash"], wide, wide.learnable if backward else ())
    answer = {name: each.bfloat16() for name, each in binding.run(backward=backward).items()}
    del wide, binding
    verdicts = []

    def judge() -> None:
        findings = Examiner(inputs, backward=backward).judge(answer, None)
        verdicts.append(worst_finding(findings).verdict)

    seconds, peak = seconds_and_peak(judge)
    # One head stands for each, as all at once would not fit in memory.
    qkv = torch.randn(3, length, case.d_head, requires_grad=backward)

    def eager_head() -> None:
        q, k, v = qkv
        out = torch.softmax(q @ k.T * case.softmax_scale, -1) @ v
        if backward:
            out.backward(torch.ones_like(out))

    eager = batch * heads * min(seconds_and_peak(eager_head)[0] for _ in range(2))
    size = sum(
        each.nbytes for each in (*inputs.tensors.values(), inputs.grad_out, *answer.values())
    )
    print(
        f"{'fwd_bwd' if backward else 'fwd'} {case.id}: {verdicts[0]} in {seconds:.1f} s, or "
        f"{seconds / eager:.1f} eager calls; {peak / 2**20:.0f} MiB, beside {size / 2**20:.0f} MiB "
        "of inputs and answer"
    )
    # The chunks that it works in take this much, whatever the case.
    return seconds <= MOST_EAGER_CALLS * eager and peak <= MOST_MEMORY * size + 2**28


def main() -> int:
    if sys.argv[1:]:
        batch, heads, length, backward = map(int, sys.argv[1:])
        return int(not measure(batch, heads, length, bool(backward)))
    runs = [(*size, backward) for backward in (0, 1) for size in SIZES]
    codes = [subprocess.call([sys.executable, __file__, *map(str, run)]) for run in runs]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
