"""tritonbench's names for backends."""

from collections.abc import Iterator, Sequence

# By operator: their name, and ours for the same implementation.
ALIASES = {
    "flash_attention": {"cudnn": "sdpa_cudnn"},
    "flex_attention": {"compiled": "flex_attention"},
    "decoding_attention": {
        "triton_splitk": "xformers_splitk",
        "fa2_kvcache": "flash_v2_kvcache",
        "fa3_kvcache_gqa_heuristic": "flash_v3_kvcache",
    },
    "blackwell_attentions": {
        "cudnn_sdpa": "sdpa_cudnn",
        "cutedsl_blackwell": "flash_v4",
        "vanilla_fa4": "flash_v4",
    },
}
# Their name, and our nearest backend. It is another kernel, so its rows keep our name.
SUBSTITUTES = {
    "triton_tutorial_flash_v2": "triton_flash",
    "eager": "aten",
    "cutlass_blackwell": "xformers",
    **dict.fromkeys(
        (
            "triton_flash_v2",
            "triton_flash_v2_tma",
            "triton_flash_v2_ws",
            "triton_tutorial_FA2",
            "triton_tutorial_flash_v2_blackwell",
            "triton_tutorial_flash_v2_persistent_blackwell",
            "triton_tutorial_flash_v2_tma_ws_persistent_blackwell",
            "triton_tutorial_flash_dp_persistent_blackwell",
            "gluon_blackwell_tutorial_fwd",
            "gluon_blackwell_tutorial_persistent_fwd",
            "tlx_blackwell_ws_pipelined_fwd",
            "tlx_blackwell_ws_pipelined_persistent",
            "tlx_blackwell_ws_pipelined_persistent_fwd",
        ),
        "triton_flash_tma",
    ),
}
OURS = {theirs: ours for names in ALIASES.values() for theirs, ours in names.items()} | SUBSTITUTES


def ours(name: str, known: Sequence[str]) -> str:
    return name if name in known else OURS.get(name, name)


def starting_with(prefixes: Sequence[str], known: Sequence[str]) -> Iterator[str]:
    """Yields the names with these prefixes. An unmatched one stays, to be refused as unknown."""
    for prefix in prefixes:
        yield from [name for name in (*known, *OURS) if name.startswith(prefix)] or [prefix]


def substitutions(names: Sequence[str], known: Sequence[str]) -> list[str]:
    return [
        f"{name} is not here. {OURS[name]}, a different kernel, runs under its own name instead"
        for name in dict.fromkeys(names)
        if name in SUBSTITUTES and name not in known
    ]
