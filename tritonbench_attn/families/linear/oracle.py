"""The error budget of linear attention. docs/how-it-works/accuracy.md states the rule."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES, Tensors
from tritonbench_attn.families.common.grading import WELL_WITHIN, BaseOracle
from tritonbench_attn.families.linear.case import LinearCase
from tritonbench_attn.families.linear.inputs import LinearInputs
from tritonbench_attn.families.linear.reference import Method, solve
from tritonbench_attn.verify.budget import Budget, Excess, rounding_noise, squared_norms

_ROUNDINGS = 4  # of a row's own size, which any kernel may make
_FP32_ROUNDINGS = 32  # there the sums and exp round as coarsely as the operands do
_TF32_GAIN = 2**-10  # a tensor core truncates the fp32 operands of a 16-bit kernel
_LONGEST_SUM = 256  # of log_decay, in tokens
_FEW_TOKENS = 256  # over all heads
_NEGLIGIBLE = 1e-9  # in the gradient of a state that has decayed, beside an output's of about 1
_BY_STATE = ("state", "dinitial_state")


class Oracle(BaseOracle):
    """Computes the reference once, and each yardstick when an answer first needs it."""

    budget_names = ("chunked-kernel", "widest")

    def __init__(self, inputs: LinearInputs, *, backward: bool, is_quick: bool) -> None:
        self._inputs, self._backward, self._is_quick = inputs, backward, is_quick
        self._dtype = TORCH_DTYPES[inputs.case.dtype]
        self._methods = list(_methods(inputs.case))
        self._yardsticks: list[Tensors] = []
        self._sequences = [b for b, slot in enumerate(inputs.slots()) if slot >= 0]
        self.reference = solve(inputs, Method(), backward=backward)
        self.expected = {name: self.rows(name, each) for name, each in self.reference.items()}

    def rows(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a tensor as [rows, width], without its padding requests.

        One with a single number for each token has a whole head in a row.
        """
        case = self._inputs.case
        if case.padding and case.q_lens and name == "out":
            is_real = self._inputs.tensors["state_indices"] >= 0
            lens = self._inputs.tensors["cu_seqlens"].diff().long()
            tensor = tensor[:, :, is_real.repeat_interleave(lens).to(tensor.device)]
        elif case.padding:
            tensor = tensor[self._sequences]
        return tensor.flatten(0, -2)

    def coordinates(self, name: str) -> tuple[Tensor, str]:
        case, shape = self._inputs.case, self.reference[name].shape
        axes = [torch.arange(size, device="cpu") for size in shape[:-1]]
        if len(shape) == 3:
            axes.append(torch.arange(1, device="cpu"))
        places = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        if case.q_lens and len(shape) == 4 and name not in _BY_STATE:
            tokens = [(b, t) for b, length in enumerate(case.q_lens) for t in range(length)]
            places[..., ::2] = torch.tensor(tokens, device="cpu")
        return self.rows(name, places), "key channel" if name in _BY_STATE else "token"

    def strict_excess(self, name: str, found: Tensor) -> Excess:
        """A yardstick can only widen the budget, so an answer well within it needs no more."""
        least = len(self._yardsticks) if self._is_quick else max(3, len(self._yardsticks))
        for count in range(least, len(self._methods)):
            if (excess := self._budget(name, count).excess(found)).ratio <= WELL_WITHIN:
                return excess
        return self.strict(name).excess(found)

    def relaxed_excess(self, name: str, found: Tensor, lossy: str | None) -> Excess:
        return self.relaxed(name).excess(found)

    def strict(self, name: str) -> Budget:
        return self._budget(name, len(self._methods))

    def relaxed(self, name: str) -> Budget:
        strict = self.strict(name)
        if name != "dlog_decay":
            return strict.relaxed(strict)
        # Some kernels take it from dq and dk in 16 bits. Under strong decay that leaves only noise.
        coarse = self._budget(name, len(self._methods), cancels_in=self._dtype)
        return coarse.relaxed(coarse)

    def _budget(self, name: str, count: int, cancels_in: torch.dtype = torch.float32) -> Budget:
        """Returns the limits that the first `count` yardsticks give."""
        for method in self._methods[len(self._yardsticks) : count]:
            self._yardsticks.append(solve(self._inputs, method, backward=self._backward))
        expected = self.expected[name]
        variance = (_noise(self._dtype) + self._decay_noise) * squared_norms(expected)[:, 0]
        if name == "dlog_decay":
            variance = variance + _noise(cancels_in) * self._cancelling_terms()
        if name == "dinitial_state":
            variance = variance + _NEGLIGIBLE**2 * expected.shape[1]
        answers = [self.rows(name, each[name]) for each in self._yardsticks[:count]]
        budget = Budget.from_yardsticks(expected, answers, variance, self._dtype)
        if self._dtype == torch.float32:
            return budget
        return dataclasses.replace(budget, gain=budget.gain + _TF32_GAIN)

    @cached_property
    def _decay_noise(self) -> float:
        """The relative variance of a decay that is a difference of two running sums in fp32."""
        log_decay = self._inputs.tensors.get("log_decay")
        if log_decay is None:
            return 0.0
        sums = torch.stack([each.sum(2) for each in log_decay.split(_LONGEST_SUM, 2)])
        return (rounding_noise(torch.float32) * float(sums.abs().max())) ** 2

    def _cancelling_terms(self) -> Tensor:
        """Returns, for each row of dlog_decay, the squares of the terms that may cancel in it.

        At each token, that gradient is the sum of `q dq - k dk` over the rest of the sequence.
        """
        case, tensors = self._inputs.case, self._inputs.tensors
        terms = squared_norms(tensors["q"] * self.reference["dq"])
        terms = terms + squared_norms(tensors["k"] * self.reference["dk"])
        sequences = terms.split(list(case.q_lens), 2) if case.q_lens else [terms]
        sums = torch.cat([each.flip(2).cumsum(2).flip(2) for each in sequences], 2)
        sums = sums.repeat_interleave(case.group_size, 1) / case.group_size
        return sums.flatten() if case.decays_by_channel else sums.sum(2).flatten()


def _noise(dtype: torch.dtype) -> float:
    """Returns the least relative variance of a result, without that of its own rounding."""
    roundings = _FP32_ROUNDINGS if dtype == torch.float32 else _ROUNDINGS
    return (roundings - 1) * rounding_noise(dtype) ** 2


def _methods(case: LinearCase) -> Iterator[Method]:
    """Yields the yardsticks: honest orders of the work, with the likeliest and cheapest first."""
    dtype = TORCH_DTYPES[case.dtype]
    yield Method(64, dtype)
    yield Method(16, dtype)
    yield Method(128, dtype, solves_last=True)
    if case.seq_len > 64:
        yield Method(256, dtype)
    if dtype == torch.float32:
        yield Method(1, dtype)  # the recurrence itself
    # The error of a few numbers is one draw, which a few other draws do not bound.
    if case.n_heads * sum(case.lens) <= _FEW_TOKENS:
        for dither, solves_last in itertools.product((1.1, 1.3, 1.5, 1.7), (False, True)):
            yield Method(64, dtype, solves_last, dither)
