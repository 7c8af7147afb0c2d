"""The public way to run Triton kernels, and code that needs CUDA, in a process without a GPU."""

from tritonbench_attn.emulator import interpreter, virtual_gpu
from tritonbench_attn.launches.targets import TARGETS, virtual_architecture


def emulate(arch: str | None = None) -> None:
    """Runs this process's Triton kernels in the repaired interpreter, as the gate does.

    With `arch`, such as "sm_90", the process also gets a virtual GPU. Call it before torch or
    triton is imported.
    """
    if arch:
        virtual_gpu.install(TARGETS[virtual_architecture(arch)])
    else:
        interpreter.enable()
