"""Checks with known answers, run each time that the virtual GPU starts.

It rests on private names in torch and Triton, and on the calls that torch makes to CUDA. If a
release changes one, no verdict is better than a wrong one.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritonbench_attn.emulator.repairs.launch import Launch
from tritonbench_attn.emulator.virtual_gpu import runtime
from tritonbench_attn.errors import RunError, summarize
from tritonbench_attn.launches.targets import Target


@triton.jit
def _double(values):
    offsets = tl.arange(0, 4)
    tl.store(values + offsets, 2 * tl.load(values + offsets))


def _describes(target: Target) -> bool:
    driver, seen = triton.runtime.driver.active, torch.cuda.get_device_properties(1)
    return (
        (seen.major, seen.minor) == target.capability
        and seen.multi_processor_count == target.multiprocessors
        and str(driver.get_current_target().arch) == target.name.removeprefix("sm_")
        and driver.utils.get_device_properties(0)["max_shared_mem"] == target.shared_bytes
    )


def _computes() -> bool:
    x = torch.arange(6.0, device="cuda").view(2, 3)
    x[:, 1:] += 1
    product = x @ x.T
    return product.is_cuda and product.tolist() == [[13, 28], [28, 70]]


def _draws_from_its_seed() -> bool:
    def draws() -> list[float]:
        generator = torch.Generator("cuda").manual_seed(0)
        return [float(torch.rand((), device="cuda", generator=generator)) for _ in range(2)]

    first = draws()
    return first == draws() and first[0] != first[1]


def _launches() -> bool:
    values = torch.arange(4.0, device="cuda")
    _double[(1,)](values)
    return values.tolist() == [0, 2, 4, 6]


def _raises(kind: type[Exception], call: Callable[[], object]) -> bool:
    try:
        call()
    except kind:
        return True
    return False


def _keeps_devices_apart() -> bool:
    here, there = torch.ones(4, device="cuda:0"), torch.ones(4, device="cuda:1")
    return _raises(RuntimeError, lambda: here + there) and _raises(
        ValueError, lambda: _double[(1,)](there)
    )


def _refuses_machine_code() -> bool:
    before = runtime.refusals()
    return _raises(RuntimeError, lambda: torch.cuda._sleep(1)) and runtime.refusals() > before


def require_passing(target: Target) -> None:
    checks: dict[str, Callable[[], bool]] = {
        "its properties": lambda: _describes(target),
        "arithmetic": _computes,
        "random numbers": _draws_from_its_seed,
        "a Triton launch": _launches,
        "two devices": _keeps_devices_apart,
        "machine code": _refuses_machine_code,
    }
    if not triton.knobs.runtime.interpret:
        del checks["a Triton launch"], checks["two devices"]
    launches = Launch.count
    for name, check in checks.items():
        try:
            fault = None if check() else "a wrong answer"
        except Exception as error:
            fault = summarize(error)
        if fault:
            raise RunError(
                f"the virtual GPU cannot be trusted with torch {torch.__version__} and triton "
                f"{triton.__version__}: its self-test failed on {name} ({fault})"
            )
    Launch.count = launches
