"""torch's global settings, as values that can be saved and put back."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tritonbench_attn.hardware import tf32

_CUDA, _CUDNN = torch.backends.cuda, torch.backends.cudnn
_ATTRIBUTES = (
    (torch.backends, "fp32_precision"),
    (_CUDA.matmul, "allow_fp16_reduced_precision_reduction"),
    (_CUDA.matmul, "allow_bf16_reduced_precision_reduction"),
    (_CUDA.matmul, "allow_fp16_accumulation"),
    (_CUDNN, "enabled"),
    (_CUDNN, "benchmark"),
    (_CUDNN, "deterministic"),
)
_GETTERS_AND_SETTERS: tuple[tuple[Callable[[], bool], Callable[[bool], object]], ...] = (
    (_CUDA.flash_sdp_enabled, _CUDA.enable_flash_sdp),
    (_CUDA.mem_efficient_sdp_enabled, _CUDA.enable_mem_efficient_sdp),
    (_CUDA.cudnn_sdp_enabled, _CUDA.enable_cudnn_sdp),
    (_CUDA.math_sdp_enabled, _CUDA.enable_math_sdp),
    (_CUDA.fp16_bf16_reduction_math_sdp_allowed, _CUDA.allow_fp16_bf16_reduction_math_sdp),
)


class Defaults(NamedTuple):
    """torch's defaults. Those that the user's code sets are kept from the reference."""

    dtype: torch.dtype
    device: torch.device
    deterministic: int

    @classmethod
    def current(cls) -> "Defaults":
        mode = torch.get_deterministic_debug_mode()
        return cls(torch.get_default_dtype(), torch.get_default_device(), mode)

    def apply(self) -> None:
        if self != self.current():
            torch.set_default_dtype(self.dtype)
            torch.set_default_device(None if self.device.type == "cpu" else self.device)
            torch.set_deterministic_debug_mode(self.deterministic)


class Switches(NamedTuple):
    """The defaults, and the settings that choose a GPU's attention kernels and their precision."""

    defaults: Defaults
    matmul_precision: tf32.State
    attributes: list[object]
    sdpa: list[bool]

    @classmethod
    def current(cls) -> "Switches":
        attributes = [getattr(owner, name) for owner, name in _ATTRIBUTES]
        sdpa = [getter() for getter, _ in _GETTERS_AND_SETTERS]
        return cls(Defaults.current(), tf32.read_state(), attributes, sdpa)

    def apply(self) -> None:
        if self == self.current():
            return
        self.defaults.apply()
        for (owner, name), value in zip(_ATTRIBUTES, self.attributes, strict=True):
            setattr(owner, name, value)
        tf32.write_state(self.matmul_precision)
        for (_, setter), is_on in zip(_GETTERS_AND_SETTERS, self.sdpa, strict=True):
            setter(is_on)
