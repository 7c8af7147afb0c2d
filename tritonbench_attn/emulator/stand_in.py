"""A stand-in for Triton's driver, which needs a GPU."""

from typing import Any

from triton.backends.compiler import GPUTarget

from tritonbench_attn.launches.targets import TARGETS, Target


class StandInDriver:
    """Answers questions about a GPU, and launches nothing."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        target = self._target
        if target.is_nvidia:
            return GPUTarget("cuda", int(target.name[3:]), target.warp_size)
        return GPUTarget("hip", target.name, target.warp_size)

    def get_current_device(self) -> int:
        # Triton caches a kernel's compiler by device, so each target is a device of its own.
        return 1000 + list(TARGETS).index(self._target.name)

    def get_current_stream(self, _device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_properties(self, _device: Any) -> dict[str, int]:
        return {
            "max_shared_mem": self._target.shared_bytes,
            "max_num_regs": 65536 if self._target.is_nvidia else 131072,
            "multiprocessor_count": self._target.multiprocessors,
            "warpSize": self._target.warp_size,
        }
