"""Triton on the virtual GPU: its driver describes that GPU, and the interpreter runs launches."""

from typing import Any

import torch
import triton
from triton.backends.nvidia import driver

from tritonbench_attn.emulator.stand_in import StandInDriver
from tritonbench_attn.emulator.virtual_gpu import runtime
from tritonbench_attn.errors import MachineCodeError
from tritonbench_attn.launches.targets import Target


class _CudaUtils:
    """Stands in for Triton's own, which is a C extension that calls the real driver."""

    def get_device_properties(self, device: Any) -> dict[str, int]:
        properties: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "warpSize": properties.warp_size,
            **dict.fromkeys(("sm_clock_rate", "mem_clock_rate", "mem_bus_width"), 0),  # no speed
        }

    def load_binary(self, name: str, *_: Any) -> None:
        runtime.count_refusal()
        raise MachineCodeError(f"the compiled kernel {name}")


def _is_host_memory(argument: str, tensor: Any) -> bool:
    """Returns True, as all virtual memory is, but refuses a tensor on another device."""
    current = torch.device("cuda", torch.cuda.current_device())
    if tensor.device != current and tensor.data_ptr():
        hint = ": launch inside `with torch.cuda.device(q.device)`" if tensor.is_cuda else ""
        raise ValueError(f"{argument} is on {tensor.device}, but the launch is on {current}{hint}")
    return True


def install(target: Target) -> None:
    driver.CudaUtils = _CudaUtils
    driver.CudaLauncher = lambda *_: None
    if not target.is_nvidia:
        triton.runtime.driver.set_active(StandInDriver(target))
    if triton.knobs.runtime.interpret:
        from tritonbench_attn.emulator.repairs import launch

        launch.is_host_memory = _is_host_memory
