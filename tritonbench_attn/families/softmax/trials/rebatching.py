"""The same sequences as a server might batch them otherwise: alone, in chunks, or among others."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import QKV
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import Inputs, constants, tensor_shapes
from tritonbench_attn.families.softmax.masks import by_sequence, indices_of


class Piece(NamedTuple):
    """Some rows of sequence b, over its first keys."""

    b: int
    rows: range
    keys: int

    @classmethod
    def of(cls, case: Case, b: int, rows: range | None = None) -> "Piece":
        """Makes a piece with the keys that the cache holds once the last of these rows is in it."""
        queries, keys = case.lengths[b]
        rows = range(queries) if rows is None else rows
        return cls(b, rows, max(0, keys - (queries - rows.stop)))


def case_of(case: Case, pieces: Sequence[Piece], *, trims: bool) -> Case:
    """Makes the case of these pieces. With `trims`, a cache is only as long as its longest.

    Raises UsageError if there is no such case.
    """
    queries, keys = (tuple(len(p.rows) for p in pieces), tuple(p.keys for p in pieces))
    has_room = case.kv_lens and not (case.packed_kv or trims)
    return dataclasses.replace(
        case,
        batch=len(pieces),
        seq_len=max(queries),
        seq_len_kv=case.seq_len_kv if has_room else max(keys),
        q_lens=case.q_lens and queries,
        kv_lens=case.kv_lens and keys,
        capture=None,
    )


def rebatched(inputs: Inputs, pieces: Sequence[Piece], case: Case) -> Inputs:
    """Copies the pieces' very bits into inputs for `case`, which `case_of` made of them."""
    given, shapes = inputs.tensors, tensor_shapes(case)
    owners = [piece.b for piece in pieces]
    tensors = given | {name: tensor.to(inputs.device) for name, tensor in constants(case)}
    tensors |= {name: given[name].new_zeros(shapes[name]) for name in QKV}
    for name, tensor in given.items():
        if name.endswith("_descale") or name == "tree_mask":
            tensors[name] = tensor[owners]
        elif name == "alibi_slopes":
            tensors[name] = tensor
        elif name == "key_indices":
            rows = [_indices(inputs, piece) for piece in pieces]
            tensors[name] = by_sequence(case, rows)
    result = Inputs(case, tensors, inputs.grad_out.new_zeros(shapes["grad_out"]))
    for b, piece in enumerate(pieces):
        result.query_rows(tensors["q"], b).copy_(rows_of(inputs, given["q"], piece))
        for name in ("k", "v"):
            _put_keys(result, name, b, inputs.key_slots(given[name], piece.b)[:, : piece.keys])
    return result


def rows_of(inputs: Inputs, tensor: Tensor, piece: Piece) -> Tensor:
    """Returns a piece's [H, rows, ...] of a tensor that is laid out like q."""
    return inputs.query_rows(tensor, piece.b)[:, piece.rows.start : piece.rows.stop]


def _indices(inputs: Inputs, piece: Piece) -> Tensor:
    rows = indices_of(inputs.case, inputs.tensors["key_indices"], piece.b)
    rows = rows[piece.rows.start : piece.rows.stop]
    return rows.masked_fill(rows >= piece.keys, -1)


def _put_keys(into: Inputs, name: str, b: int, keys: Tensor) -> None:
    if size := into.case.page_size:
        position = torch.arange(keys.shape[1], device=keys.device)
        pages = into.tensors["page_table"][b, position // size].long()
        # As bytes, since fp8 cannot be assigned to by index.
        pool = into.tensors[name].view(torch.uint8)
        pool[pages, :, position % size] = keys.contiguous().view(torch.uint8).transpose(0, 1)
    else:
        into.key_slots(into.tensors[name], b)[:, : keys.shape[1]].copy_(keys)
