"""Calls a backend, and compiles the Triton kernels that it launches instead of running them."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.backends.binding import BaseBinding
from tritonbench_attn.backends.selection import unsupported_reasons
from tritonbench_attn.compiler.figures import Compilation, Inspection
from tritonbench_attn.emulator.virtual_gpu import is_virtual
from tritonbench_attn.errors import MachineCodeError, summarize
from tritonbench_attn.family import family_of
from tritonbench_attn.problem import Mode, Problem
from tritonbench_attn.process.session import Session
from tritonbench_attn.reasons import joined

if TYPE_CHECKING:
    from tritonbench_attn.emulator.compiling import Launch

_MOST_ELEMENTS = 2**26


class DryCall(NamedTuple):
    launches: list["Launch"]
    forward_launches: int | None  # how many of them the forward made, if it got to its end
    failure: str | None


def inspect_backend(session: Session, problem: Problem, request: Compilation) -> Inspection:
    from tritonbench_attn.compiler.analysis import figures, listings

    launches, forward_launches, failure = dry_call(session, problem, request)
    found = Inspection(failure=failure)
    for index, launch in enumerate(launches):
        texts = listings(launch)
        is_backward = forward_launches is not None and index >= forward_launches
        found.kernels.append(
            figures(launch, request.target, texts, request.backend, problem.case.id, is_backward)
        )
        found.listings.append(texts if request.with_listings else {})
    return found


def dry_call(session: Session, problem: Problem, request: Compilation) -> DryCall:
    """Compiles what a backend launches on one problem. Triton keeps each kernel in its cache."""
    from tritonbench_attn.emulator.compiling import compile_launches

    # What it asks of this machine's device is beside the point.
    backend = dataclasses.replace(
        session.backend(request.backend), devices=None, unavailable=None, why_not=None
    )
    if reasons := unsupported_reasons(backend, problem.case, session.device):
        return DryCall([], None, joined(reasons).text)
    failure, forward_launches = None, None
    options = {"all_configs": request.all_configs, "is_virtual": is_virtual(session.device)}
    with compile_launches(request.target, **options) as launches:
        try:
            with (
                session.running(request.backend),
                _grad_mode(problem.mode),
                backend.context(),
                _WithoutLargeResults(),  # type: ignore[no-untyped-call]
            ):
                binding, returned = _forward(backend, problem, session.device)
                forward_launches = len(launches)
                if problem.mode.has_backward and (launches or request.is_shared_out):
                    binding.backward(returned)
        except MachineCodeError as error:
            failure = str(error) if launches else None  # else it is no Triton backend
        except (Exception, SystemExit) as error:
            failure = summarize(error, limit=1000)
    return DryCall(launches, forward_launches, failure)


def _grad_mode(mode: Mode) -> contextlib.AbstractContextManager[Any]:
    return torch.set_grad_enabled(mode != Mode.FWD_NO_GRAD)


def _forward(
    backend: BaseBackend, problem: Problem, device: torch.device
) -> tuple[BaseBinding, Any]:
    inputs = family_of(backend).blank_inputs(problem.case, device)
    if backend.layout != "bhsd":
        inputs = inputs.clone(backend.layout)
    differentiates = backend.needs_grad(problem.mode, torch.device("cuda"))
    binding = backend.bind(inputs, inputs.learnable if differentiates else ())
    return binding, binding.forward()


class _WithoutLargeResults(TorchDispatchMode):
    """Leaves large results unwritten, as they would take a CPU minutes and all its memory."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
        if tensors and not op.is_view:
            with contextlib.suppress(RuntimeError):  # it depends on values, so it has to run
                meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, given)
                result = op(*meta_args, **meta_kwargs)
                sizes = (
                    t.numel() for t in (*tensors, *tree_leaves(result)) if isinstance(t, Tensor)
                )
                if max(sizes) > _MOST_ELEMENTS:
                    return _unwritten(op, given, result, tensors[0].device)
        return op(*args, **given[1])


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), device="meta")


def _unwritten(op: Any, given: Any, result: Any, device: torch.device) -> Any:
    if op._schema.is_mutable:
        return given[1].get("out", given[0][0])
    return tree_map_only(
        Tensor, lambda t: t.new_empty_strided(t.shape, t.stride(), device=device), result
    )
