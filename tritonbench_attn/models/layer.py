"""One kind of attention layer in a model, however it was learnt."""

from dataclasses import dataclass, field, replace
from typing import Any

_SHORT_CONTEXT = 2048  # a model with a context up to this is run at its full context


@dataclass(frozen=True)
class Layer:
    kind: str  # tells it from the model's other layers
    fields: dict[str, Any]  # of the case
    lengths: dict[str, int] = field(default_factory=dict)  # defaults, where the model has its own
    decode: dict[str, Any] | None = None  # what differs when decoding; None if it never does
    keys: int | None = None  # of cross-attention, where they do not depend on the input
    count: int | None = field(default=None, compare=False)  # how many the model has, where known

    @property
    def is_linear(self) -> bool:
        return "variant" in self.fields


def in_tower(tower: str, layers: list[Layer]) -> list[Layer]:
    return [replace(layer, kind=f"{tower} {layer.kind}".strip()) for layer in layers]


def context_length(positions: int | None) -> dict[str, int]:
    """Returns the `lengths` of a text model with this many positions."""
    if not positions or positions > _SHORT_CONTEXT:
        return {}
    # RoBERTa's 514 counts two positions that no token takes.
    return {"seq_len": 512 if positions == 514 else positions}


def latent_decode(rank: int, rope: int) -> dict[str, Any]:
    """Returns the fields for decoding from a compressed cache: one KV head, with v inside k."""
    return {"n_heads_kv": 1, "d_head": rank + rope, "d_head_v": rank, "v_from_k": True}
