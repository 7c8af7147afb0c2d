"""Two layers that share their masks, inside both variants of torch.utils.checkpoint."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, Observation, changed_inputs
from tritonbench_attn.verify.finding import Finding


def checkpointed(attempt: Attempt) -> Evidence:
    if not attempt.backward:
        yield from attempt.observe(attempt.bind())
        return
    for reentrant in (False, True):
        attempt.activity = f"inside checkpoint(use_reentrant={reentrant})"
        binding = attempt.bind()
        versions = _versions(binding)
        answer = _two_layers(binding, reentrant)
        yield from changed_inputs(binding, attempt.inputs)
        yield Observation(answer, attempt.inputs)
        for name, version in _versions(binding).items():
            if version != versions[name]:  # even if undone, it spoils what other layers saved
                yield Finding(name, "fail", f"the kernel wrote to its input {name} in place")


def _two_layers(binding: Binding, reentrant: bool) -> dict[str, Tensor]:
    from torch.utils.checkpoint import checkpoint

    def block(*qkv: Tensor) -> Tensor:
        first = binding.call(*qkv)
        binding.call(*qkv)
        out: Tensor = first[0] if isinstance(first, tuple | list) else first
        if torch.is_grad_enabled() and not out.requires_grad:
            binding.backward(out)  # raises the error for a kernel without a backward
        return out

    out = checkpoint(block, *binding.qkv, use_reentrant=reentrant)
    binding.answer(out)
    out.backward(binding.grad_out)  # the reentrant variant does not work with autograd.grad
    return binding.answer(out, [leaf.grad for leaf in binding.leaves.values()])


def _versions(binding: Binding) -> dict[str, int]:
    given = binding.tensors | binding.keywords | {"grad_out": binding.grad_out}
    return {name: tensor._version for name, tensor in given.items() if isinstance(tensor, Tensor)}


def trials(scope: Scope) -> Iterator[Trial]:
    # Shapes of their own, so that a mask cached by an earlier probe is not met here.
    cases = [
        shape(28, 68, causal=True),
        shape(28, 68, **MANY_FEATURES | {"kv_lens": (68, 50)}),
        shape(44, 44, heads=(2, 2), window=(9, 4), bias="full"),
    ]
    for turn, case in enumerate(cases):
        yield Trial(case, procedure=checkpointed, turn=turn)
    yield Trial(shape(28, 68, prefix_len=50), procedure=checkpointed, about=("mask",), turn=0)
