"""A linear case's tensors, and the regimes of values that they are drawn from."""

import dataclasses
import itertools
import math
import random
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from tritonbench_attn.backends.inputs import QKV, TORCH_DTYPES, BaseInputs, Tensors
from tritonbench_attn.families.linear.case import GATES, LinearCase
from tritonbench_attn.families.linear.values import Values

_LEARNABLE = (*QKV, *GATES, "initial_state")
# The range of a head's mean decay for each token. Strong decay hides what a chunk hands to the
# next, and weak decay hides errors in the decay itself, so heads differ.
_RATES = {"usual": (0.003, 0.5), "weak": (1e-4, 3e-3), "strong": (3, 25), "resets": (1e-3, 0.05)}
# What v and the initial state are multiplied by: in bf16 and fp32, to leave fp16's range; in fp16.
_MAGNITUDES = {"unit": (1, 1), "large": (2**17, 8), "small": (2**-20, 1 / 8)}


@dataclass(frozen=True)
class LinearInputs(BaseInputs):
    """If the loss depends on the final state, `tensors` also holds that gradient, `grad_state`."""

    by_token: ClassVar[tuple[str, ...]] = (*QKV, *GATES)

    case: LinearCase

    @property
    def drawn(self) -> tuple[str, ...]:
        return tuple(name for name in (*_LEARNABLE, "grad_state") if name in self.tensors)

    @property
    def learnable(self) -> tuple[str, ...]:
        return tuple(name for name in super().learnable if name in _LEARNABLE)

    @property
    def in_place(self) -> dict[str, str]:
        return {"pool": "initial_state"} if self.case.pool_size else {}

    def keeps_sign(self, name: str) -> bool:
        return name in GATES

    def without_grad_state(self) -> Self:
        tensors = {name: each for name, each in self.tensors.items() if name != "grad_state"}
        return dataclasses.replace(self, tensors=tensors)

    def slots(self) -> list[int]:
        """Returns each sequence's index into the states, or -1 for a padding request."""
        if self.case.pool_size:
            return list(self.tensors["state_indices"].tolist())
        return list(range(self.case.batch))


def make_inputs(case: LinearCase, device: torch.device, seed: int, values: Values) -> LinearInputs:
    """Draws a case's tensors. The seed changes neither its lengths nor its slots."""
    draw, shapes = _Draw(device, seed), case.tensor_shapes()
    dtype = TORCH_DTYPES[case.dtype]
    magnitude = _MAGNITUDES[values.magnitude][case.dtype == "fp16"]
    q, k = draw.queries_and_keys(shapes["k"], values.keys, is_delta_rule="beta" in case.gates)
    v = draw.normal(*shapes["v"]) * magnitude
    tensors = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}
    if "log_decay" in shapes:
        tensors["log_decay"] = -draw.decay(shapes["log_decay"], values.decay, case.seq_len)
    if "beta" in shapes:
        tensors["beta"] = draw.beta(shapes["beta"], values.beta)
    # A state, and its gradient, then weigh about as much in an answer as a few tokens do.
    if case.initial_state:
        tensors["initial_state"] = draw.normal(*shapes["initial_state"]) * magnitude / 2
    if values.has_state_gradient and case.has_backward:
        grad_state = draw.normal(case.batch, case.n_heads, case.d_head, case.d_head_v)
        tensors["grad_state"] = grad_state * abs(case.output_scale or 1) / 2
    indices = index_tensors(case, device, is_shuffled=values.mixes_in_padding)
    return LinearInputs(case, tensors | indices, draw.normal(*shapes["v"]).to(dtype))


def blank_inputs(case: LinearCase, device: torch.device) -> LinearInputs:
    """Makes real lengths and slots, and fills the rest with zeros."""
    tensors = {
        name: torch.zeros(
            shape, device=device, dtype=TORCH_DTYPES[case.dtype if name in QKV else "fp32"]
        )
        for name, shape in case.tensor_shapes().items()
    }
    indices = index_tensors(case, device, is_shuffled=False)
    return LinearInputs(case, tensors | indices, torch.zeros_like(tensors["v"]))


def index_tensors(case: LinearCase, device: torch.device, *, is_shuffled: bool) -> Tensors:
    """Makes `cu_seqlens` and `state_indices`. Padding comes last, unless it `is_shuffled` in."""
    lists = {}
    if case.q_lens:
        lists["cu_seqlens"] = [0, *itertools.accumulate(case.q_lens)]
    if case.pool_size:
        rng = random.Random(f"{case.pool_size} {case.batch} {case.seq_len}")
        slots = rng.sample(range(case.pool_size), case.batch - case.padding)
        # Kernels take the first slot for "none", and padding lands on the last.
        end = rng.choice((0, 0, case.pool_size - 1))
        if end not in slots:
            slots[rng.randrange(len(slots))] = end
        lists["state_indices"] = slots + [-1] * case.padding
        if is_shuffled:
            rng.shuffle(lists["state_indices"])
    return {n: torch.tensor(each, dtype=torch.int32, device=device) for n, each in lists.items()}


class _Draw:
    """Draws float32 tensors from one seed. `Values` describes the regimes."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._device).normal_(
            generator=self._generator
        )

    def uniform(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._device).uniform_(
            generator=self._generator
        )

    def queries_and_keys(
        self, shape: tuple[int, ...], regime: str, *, is_delta_rule: bool
    ) -> tuple[Tensor, Tensor]:
        """Draws them from a SiLU, and normalises them, as a longer key blows a delta rule up."""
        batch, heads, length, dim = shape
        q, k = functional.silu(self.normal(2, *shape))
        if regime == "alike":
            k = functional.silu(self.normal(batch, heads, 1, dim)) + k / 3
        # Unless a query is near some keys, in a wide head each write would weigh little.
        q, k = functional.normalize(q + k / 2, dim=3), functional.normalize(k, dim=3)
        if regime == "uneven":
            q = q * (0.5 + 3.5 * self.uniform(batch, heads, length, 1))
            k = k * (0.3 + 0.7 * self.uniform(batch, heads, length, 1))
            k = k if is_delta_rule else 3 * k
        return q, k

    def decay(self, shape: tuple[int, ...], regime: str, length: int) -> Tensor:
        """Draws minus the log_decay. Each head, token and channel gets a factor of its own."""
        batch, heads, tokens, *channels = shape
        low, high = _RATES[regime]
        places = (self.uniform(heads).argsort() + 0.25 + self.uniform(heads) / 2) / heads
        rates = low * (high / low) ** places
        decay = rates[:, None, None] * (0.7 * self.normal(batch, heads, tokens, 1)).exp()
        if channels:
            decay = decay * 3 ** (2 * self.uniform(heads, 1, *channels) - 1)
            decay = decay * (0.5 + self.uniform(*shape))
        chance, moderate = self.uniform(batch, heads, tokens, 1), 0.1 + self.uniform(*decay.shape)
        if regime == "weak":
            decay = torch.where(self.uniform(*chance.shape) < 0.2, 0, decay)
        if regime == "resets":
            reset = 60 + 240 * self.uniform(*decay.shape)
            decay = torch.where(chance > 1 - min(0.25, 0.01 + 2 / length), reset, decay)
        # With some moderate tokens, every regime shows most faults of the decay and of the state.
        share = 0.4 if regime == "strong" else min(0.5, 4 / length)
        return torch.where(chance < share, moderate, decay).view(shape)

    def beta(self, shape: tuple[int, ...], regime: str) -> Tensor:
        beta = torch.sigmoid(1.5 * self.normal(*shape))
        if regime == "up to 2":
            return 2 * beta
        if regime == "often 0 or 1" and math.prod(shape) > 1:
            return (1.6 * beta - 0.2).clamp(0, 1)
        return beta
