"""The rules that a case must keep: the range of each field, and which fields go together."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.families.common.cases import require_finite_scale, require_valid_sizes
from tritonbench_attn.problem import HALF_DTYPES, MAX_SIZE

if TYPE_CHECKING:
    from tritonbench_attn.families.softmax.case import Case

KV_DTYPES = ("fp8", "int8")

BIAS_KINDS = ("full", "head", "relative")

BLOCK_SHARINGS = ("group", "all")


def require_valid(case: "Case", optional_sizes: Sequence[str]) -> None:
    """Raises UsageError if there is no such case. `optional_sizes` are features that are sizes."""
    require_valid_sizes(case, optional_sizes)
    require_finite_scale(case.scale)
    _check_logits(case)
    _check_lengths(case)
    _check_masks(case)
    _check_blocks(case)
    _check_cache(case)
    _check_tree(case)


def _check_logits(case: "Case") -> None:
    if case.softcap is not None and not 0 < case.softcap < math.inf:
        raise UsageError(f"softcap must be positive and finite, not {case.softcap}")
    if not 0 <= case.dropout < 1:
        raise UsageError(f"dropout must be at least 0 and below 1, not {case.dropout}")
    if case.bias is not None and case.bias not in BIAS_KINDS:
        raise unknown("bias", str(case.bias), BIAS_KINDS)


def _check_lengths(case: "Case") -> None:
    for name, bound in (("q_lens", "seq_len"), ("kv_lens", "seq_len_kv")):
        if (lens := getattr(case, name)) is None:
            continue
        if len(lens) != case.batch:
            raise UsageError(f"{name} has {len(lens)} entries, but batch is {case.batch}")
        most = getattr(case, bound)
        if not all(type(n) is int and 0 <= n <= most for n in lens):
            raise UsageError(f"{name} must be whole numbers from 0 to {bound} ({most})")
        if (name == "q_lens" or case.packed_kv) and max(lens) != most:
            raise UsageError(f"{bound} ({most}) must be the longest of {name} when packed")
    if case.packed_kv and (case.q_lens is None or case.kv_lens is None or case.page_size):
        raise UsageError("packed_kv needs q_lens and kv_lens, and excludes page_size")
    if case.kv_lens is None and (case.page_size or case.q_lens):
        raise UsageError("page_size and q_lens each need kv_lens")


def _check_masks(case: "Case") -> None:
    window = case.window
    if window and (len(window) != 2 or not all(type(n) is int and n >= -1 for n in window)):
        raise UsageError(f"window must be two whole numbers, each -1 or more, not {window}")
    if case.prefix_len is not None:
        if type(case.prefix_len) is not int or case.prefix_len < 0:
            raise UsageError(f"prefix_len must be 0 or more, not {case.prefix_len!r}")
        if case.causal:
            raise UsageError("prefix_len is causal after its prefix: leave causal off")
    if case.doc_lens is not None and not (
        all(type(n) is int and n >= 0 for n in case.doc_lens)
        and sum(case.doc_lens) == case.seq_len == case.seq_len_kv
    ):
        raise UsageError("doc_lens must add up to seq_len, which must equal seq_len_kv")
    if case.kv_lens is not None and (case.doc_lens or case.prefix_len is not None):
        raise UsageError("doc_lens and prefix_len cannot be combined with kv_lens")
    if (case.q_lens or case.page_size) and (case.bias or case.mask_mod or case.score_mod):
        raise UsageError("packed and paged cases take no bias, mask_mod or score_mod")


def _check_blocks(case: "Case") -> None:
    if case.block_size is None:
        if case.block_density is not None or case.block_sharing is not None:
            raise UsageError("block_density and block_sharing need block_size")
        return
    if case.block_density is None or not 0 < case.block_density <= 1:
        raise UsageError(f"block_density must be above 0 and at most 1, not {case.block_density}")
    if case.block_sharing not in (None, *BLOCK_SHARINGS):
        raise unknown("block_sharing", str(case.block_sharing), BLOCK_SHARINGS)
    if case.q_lens or case.page_size:
        raise UsageError("packed and paged cases take no block mask")


def _check_cache(case: "Case") -> None:
    if case.kv_dtype is not None and case.kv_dtype not in KV_DTYPES:
        raise unknown("kv_dtype", str(case.kv_dtype), KV_DTYPES)
    if case.kv_dtype and case.dtype not in HALF_DTYPES:
        raise UsageError(f"kv_dtype needs queries in bf16 or fp16, not in {case.dtype}")
    if case.v_from_k and case.d_head_v > case.d_head:
        raise UsageError(
            f"with v_from_k, d_head_v ({case.d_head_v}) must be at most d_head ({case.d_head})"
        )
    if case.dropout and (case.kv_dtype or case.v_from_k):  # its mask is read back through v
        raise UsageError("dropout cannot be combined with kv_dtype or v_from_k")


def _check_tree(case: "Case") -> None:
    if case.tree is None:
        return
    if not case.tree or not all(type(n) is int and n > 0 for n in case.tree):
        raise UsageError(f"tree must be whole numbers from 1, such as 2,2, not {case.tree}")
    if case.q_lens:
        raise UsageError("a tree cannot be combined with q_lens")
    if (nodes := tree_nodes(case.tree)) != case.seq_len:
        raise UsageError(f"this tree has {nodes} nodes, so seq_len cannot be {case.seq_len}")
    if (fewest := min(case.kv_lens or (case.seq_len_kv,))) < nodes:
        raise UsageError(
            f"the tree's {nodes} nodes are a sequence's last keys, but one has only {fewest}"
        )


def tree_nodes(branching: Sequence[int]) -> int:
    nodes = 1
    for children in reversed(branching):
        if (nodes := 1 + children * nodes) > MAX_SIZE:
            raise UsageError("this tree has over 2^31 - 1 nodes")
    return nodes
