"""A softmax trial, and the small cases that the probes start from."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.recipes import Recipe, draw, typical
from tritonbench_attn.gate.trial import BaseScope, BaseTrial, kind_of
from tritonbench_attn.launches.launch_log import LaunchLog
from tritonbench_attn.problem import Mode
from tritonbench_attn.verify.attempt import Evidence, call_once

Scope = BaseScope[Backend]


@dataclass(frozen=True)
class Trial(BaseTrial):
    """A case, with a recipe for its values and a way to call the kernel."""

    case: Case
    values: Recipe | None = typical
    procedure: Callable[[Attempt], Evidence] = call_once
    _: KW_ONLY
    lse: bool = False  # also ask for the log-sum-exp, if the kernel claims it

    @property
    def method(self) -> Hashable:
        return kind_of(self.values), kind_of(self.procedure)

    def start(
        self,
        backend: Backend,
        case: Case,
        mode: Mode,
        device: torch.device,
        seed: int,
        launches: LaunchLog,
    ) -> tuple[Attempt, Evidence]:
        attempt = Attempt(
            backend,
            case,
            mode,
            device,
            seed,
            launches,
            draw=functools.partial(draw, self.values),
            lse=self.lse and "return_lse" in backend.keywords,
        )
        return attempt, self.procedure(attempt)


def shape(queries: int = 40, keys: int = 150, /, **fields: Any) -> Case:
    """Makes a small case. Trials share its default shape, to spare kernels a compilation.

    Besides a case's fields it takes `heads`, as (query heads, KV heads), and `dim`.
    """
    batch, dim = fields.pop("batch", 1), fields.pop("dim", 64)
    batch = len(fields.get("kv_lens", ())) or batch
    heads, kv_heads = fields.pop("heads", (2, 1))
    return Case(batch, heads, kv_heads, queries, keys, dim, fields.pop("d_head_v", dim), **fields)


def packed(*lengths: tuple[int, int], **fields: Any) -> Case:
    """Makes a case of packed sequences, each given as its numbers of queries and keys."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    fields.setdefault("packed_kv", True)
    return shape(max(q_lens), max(kv_lens), q_lens=q_lens, kv_lens=kv_lens, **fields)


# Features that can all go together. The probes of calling, such as `state`, use these.
LOGIT_FEATURES: dict[str, Any] = {"scale": 0.2, "softcap": 3.0, "alibi": True, "sinks": True}

MANY_FEATURES: dict[str, Any] = {
    **LOGIT_FEATURES,
    "causal": True,
    "window": (37, 0),
    "kv_lens": (150, 67),
}
