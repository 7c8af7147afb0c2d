"""What a probe is made of: trials, each one case with its values and a way to call the kernel."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from tritonbench_attn.backends.backend import Backend
from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.recipes import Recipe, typical
from tritonbench_attn.gate.generator import Generator
from tritonbench_attn.verify.attempt import Procedure, call_once
from tritonbench_attn.verify.poison import Poison


@dataclass(frozen=True)
class Trial:
    """Features that the kernel does not claim are dropped from `case`, and its shape is
    moved to the nearest that the kernel takes.
    """

    case: Case
    values: Recipe | None = typical
    procedure: Procedure = call_once
    _: KW_ONLY
    about: tuple[str, ...] = ()  # the fields of the case without which there is no point
    backward: bool = True
    lse: bool = False  # also ask for the log-sum-exp, if the kernel claims it
    dtypes: tuple[str, ...] = ()  # only these; else the kernel's 16-bit ones
    turn: int | None = None  # at the default level, only this one of them, counting round
    poison: Poison = Poison.FILL_ON_CPU
    shrinks: bool = True
    is_generated: bool = False  # its case has its dtype


@dataclass(frozen=True)
class Scope:
    """What a probe may look at to choose its trials."""

    backend: Backend
    device: torch.device
    is_full: bool
    generator: Generator

    def claims(self, keyword: str) -> bool:
        return keyword in self.backend.features

    @property
    def has_real_gpu(self) -> bool:
        """Trials that fill a GPU would take a CPU hours."""
        return not computes_on_cpu(self.device)


def shape(queries: int = 40, keys: int = 150, /, **fields: Any) -> Case:
    """A small case. Trials share this shape where they can, to spare kernels a compilation.

    Besides a case's fields it takes `heads`, as (query heads, KV heads), and `dim`.
    """
    batch, dim = fields.pop("batch", 1), fields.pop("dim", 64)
    batch = len(fields.get("kv_lens", ())) or batch
    heads, kv_heads = fields.pop("heads", (2, 1))
    return Case(batch, heads, kv_heads, queries, keys, dim, fields.pop("d_head_v", dim), **fields)


def packed(*lengths: tuple[int, int], **fields: Any) -> Case:
    """Packed sequences, each given as its numbers of queries and keys."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    fields.setdefault("packed_kv", True)
    return shape(max(q_lens), max(kv_lens), q_lens=q_lens, kv_lens=kv_lens, **fields)


# Every feature of the logits that can go with every other.
LOGITS: dict[str, Any] = {"scale": 0.2, "softcap": 3.0, "alibi": True, "sinks": True}
EVERYTHING: dict[str, Any] = {**LOGITS, "causal": True, "window": (37, 0), "kv_lens": (150, 67)}
