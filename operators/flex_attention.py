from collections.abc import Iterator
from typing import Any

from tritonbench_attn import Case, UsageError, register_operator

from .fields import BLOCKS, HEADS, LOGITS, SERVING, TRAINING

# Settings that belong to one variant. If that variant is not chosen, they apply to all that are.
_OWNERS = {"window": "sliding_window", "prefix_len": "prefix_lm", "doc_lens": "document_mask"}
_TUNABLE = ("softcap", *_OWNERS)


def _variants(seq_len: int) -> dict[str, dict[str, Any]]:
    documents = (seq_len // 2, seq_len // 8, seq_len // 4)
    return {
        "noop": {},
        "causal": {"causal": True},
        "rel": {"bias": "relative"},
        "head_bias": {"bias": "head"},
        "alibi": {"causal": True, "alibi": True},
        "sliding_window": {"causal": True, "window": (128, 0)},
        "document_mask": {"causal": True, "doc_lens": (*documents, seq_len - sum(documents))},
        "prefix_lm": {"prefix_len": 128},
        "softcap": {"causal": True, "softcap": 20.0},
    }


@register_operator(
    fields=(
        *("batch", *HEADS, *LOGITS, *TRAINING, "bias", "kv_lens"),
        *("prefix_len", "doc_lens", "mask_mod", "score_mod", *SERVING, "tree", *BLOCKS),
    ),
    defaults={"batch": 8, "n_heads": 16, "d_head": 128, "seq_len": [2**n for n in range(7, 15)]},
    cpu_defaults={"batch": 1, "n_heads": 2, "d_head": 64, "seq_len": 256},
)
def flex_attention(
    *,
    seq_len: int,
    seq_len_kv: int | None = None,
    mod_type: tuple[str, ...] | None = None,
    sliding_window_size: int | None = None,
    decoding: bool = False,
    **fields: Any,
) -> Iterator[Case]:
    """Masks and score functions, built in or your own."""
    if sliding_window_size is not None:
        if "window" in fields:
            raise UsageError("--sliding-window-size and --window-size conflict: give one")
        fields["window"] = (sliding_window_size, 0)
    keys = seq_len_kv or max((seq_len, *fields.get("kv_lens", ())))
    fields |= {"seq_len": 1 if decoding else seq_len, "seq_len_kv": keys}
    if mod_type is None:
        yield Case.of(**fields)
        return
    variants = _variants(seq_len)
    if "all" in mod_type:
        mod_type = tuple(name for name in (*variants, *mod_type) if name != "all")
        if fields["seq_len"] != keys:  # documents are defined for self-attention only
            mod_type = tuple(name for name in mod_type if name != "document_mask")
    for name in mod_type:
        if name not in variants:
            raise UsageError(f"unknown --mod-type {name!r}. Known: {', '.join(variants)}, all")
        others = [field for field, owner in _OWNERS.items() if owner != name and owner in mod_type]
        given = {field: value for field, value in fields.items() if field not in others}
        yield _variant(name, variants[name], given)


def _variant(name: str, variant: dict[str, Any], given: dict[str, Any]) -> Case:
    for field, value in variant.items():
        if field not in _TUNABLE and given.get(field, value) != value:
            raise UsageError(f"--mod-type {name} sets {field} to {value}, not to {given[field]}")
    try:
        return Case.of(label=name, **(variant | given))
    except UsageError as error:
        raise UsageError(f"--mod-type {name}: {error}") from error
