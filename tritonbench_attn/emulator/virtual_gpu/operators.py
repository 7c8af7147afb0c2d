"""Replaces the CUDA kernel of each aten operator with its CPU kernel, run on the same memory.

Everything above the kernels stays torch's own: autograd, autocast, the caching allocator, and
each choice that torch makes by device, such as SDPA's. It holds on every thread.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.emulator.virtual_gpu import runtime
from tritonbench_attn.emulator.virtual_gpu.cuda_variants import VARIANTS
from tritonbench_attn.errors import MachineCodeError

_CPU = torch.device("cpu")
_COMPOSITE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# These only allocate, alias or ask, so torch's own CUDA code runs without a GPU.
_NO_ARITHMETIC = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "_fused_sdp_choice"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_set_to", "is_pinned"),
}
_TAKE_CPU_INDICES = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}

_registrations: list[torch.library.Library] = []  # a library's kernels go when it does


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _registrations.append(library)
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are being replaced
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("aten::") and _computes(name):
                library.impl(name, functools.partial(_run, name), "CUDA")
    # torch.compile would otherwise trace these kernels as if they were the user's code.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_run.__code__, frames._FrameExecStrategy(skip, skip))


def _computes(name: str) -> bool:
    base, _, overload = name.partition(".")
    if base.removeprefix("aten::") in _NO_ARITHMETIC:
        return False
    is_composite = not _has_kernel(name, "CUDA")
    if is_composite and not _has_kernel(name, *_COMPOSITE):
        return False  # torch breaks it into other operators
    schema = torch._C._get_schema(base, overload)
    if is_composite and any(argument.name == "device" for argument in schema.arguments):
        return False  # a factory: it allocates, then calls other operators
    if any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
        return False  # a view
    return not (base.endswith("_") and torch.Tag.inplace_view in _operator(name).tags)


def _has_kernel(name: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


@functools.cache
def _operator(name: str) -> Any:
    base, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


@functools.cache
def _cpu_kernel(name: str) -> Callable[..., Any] | None:
    operator = _operator(name)
    if name in VARIANTS:
        return functools.partial(VARIANTS[name], operator)
    is_cuda_only = "cudnn" in name or not _has_kernel(
        name, "CPU", "CompositeImplicitAutograd", *_COMPOSITE
    )
    return None if is_cuda_only else operator


@functools.cache
def _is_random(name: str) -> bool:
    return torch.Tag.nondeterministic_seeded in _operator(name).tags


def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if (kernel := _cpu_kernel(name)) is None:
        runtime.count_refusal()
        raise MachineCodeError(f"torch's {name.removeprefix('aten::')}")
    call = _Call()
    host_args = call.to_host(args)
    host_kwargs = {key: call.to_host(value) for key, value in kwargs.items()}
    call.check_devices(name, args)
    if not _is_random(name):
        return call.to_device(kernel(*host_args, **host_kwargs))
    with _seeded_by(call.generator or torch.cuda.default_generators[call.devices[0]]):
        return call.to_device(kernel(*host_args, **host_kwargs))


class _Call:
    """One operator's arguments on their way to the CPU kernel, and its results on the way back."""

    def __init__(self) -> None:
        self.devices: list[int] = []  # of each CUDA argument
        self.generator: torch.Generator | None = None
        self._cpu_tensors: list[Tensor] = []
        self._originals: dict[int, Tensor] = {}  # by the id of what the CPU kernel was given

    def to_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cuda:
                self.devices.append(value.get_device())
                alias = _host_alias(value)
            else:
                self._cpu_tensors.append(value)
                alias = value
            self._originals[id(alias)] = value
            return alias
        if isinstance(value, list | tuple):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.device):
            self.devices.append(torch.cuda.current_device() if value.index is None else value.index)
            return _CPU
        if isinstance(value, torch.Generator):
            if value.device.type != "cuda":
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            self.generator = value
            return None
        return value

    def check_devices(self, name: str, args: tuple[Any, ...]) -> None:
        """Refuses mixed devices as a GPU does, except for copies, scalars and indices."""
        is_mixed = self._cpu_tensors or len(set(self.devices)) > 1
        base = name.removeprefix("aten::").partition(".")[0]
        if not is_mixed or base in ("copy_", "_foreach_copy_"):
            return
        indices = set(map(id, args[1])) if base in _TAKE_CPU_INDICES else ()
        found = {f"cuda:{index}" for index in self.devices}
        found |= {
            "cpu" for tensor in self._cpu_tensors if tensor.dim() and id(tensor) not in indices
        }
        if len(found) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {base} was given tensors on "
                f"{' and '.join(sorted(found))}"
            )

    def to_device(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(map(self.to_device, result))
        if not isinstance(result, Tensor):
            return result
        tensor = self._originals.get(id(result))
        if tensor is None:
            tensor = torch.empty_like(result, device=torch.device("cuda", self.devices[0]))
        elif tensor.shape != result.shape:  # an `out=` that the kernel has resized
            result = result.clone()  # it may lie in the same memory, in another layout
            tensor.resize_(result.shape)
        else:
            return tensor
        _host_alias(tensor).copy_(result)
        return tensor


def _host_alias(tensor: Tensor) -> Tensor:
    """Returns a CPU tensor on the same memory, which it does not keep alive."""
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if not tensor.numel():
        return alias.resize_(tensor.shape)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), _CPU, storage.nbytes()
    )
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = alias.conj() if tensor.is_conj() else alias
    return alias._neg_view() if tensor.is_neg() else alias


@contextlib.contextmanager
def _seeded_by(generator: torch.Generator) -> Iterator[None]:
    """Makes draws follow a CUDA generator's seed and offset, so that restoring it replays them."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # the least step that Philox takes
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
