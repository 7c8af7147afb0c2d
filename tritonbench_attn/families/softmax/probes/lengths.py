"""Lengths of 1, of whole tiles, and one either side, with the weight on the first and last keys."""

from collections.abc import Iterator

import torch

from tritonbench_attn.families.softmax.trials.recipes import LEVEL_CHANNELS, Draft, edges, tied
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape

_LENGTHS = [
    *((1, 1), (1, 257), (129, 1), (2, 2), (15, 17), (17, 15), (31, 33), (33, 31), (63, 65)),
    *((65, 63), (127, 129), (129, 127), (257, 255), (64, 192), (256, 256), (7, 513)),
    *((16, 32), (32, 16), (3, 1024), (255, 64)),
]


def constant_values(draft: Draft) -> None:
    """Has each row weigh only keys that share one V, which must come back.

    A padded key would outweigh them all.
    """
    kind = torch.arange(draft.case.seq_len_kv) % LEVEL_CHANNELS
    tied(draft, draft.by_row(-8.0), lambda channel: torch.where(kind == channel, 1, 4))
    draft.v = draft.v[:, :, kind]


def trials(scope: Scope) -> Iterator[Trial]:
    for turn, (queries, keys) in enumerate(_LENGTHS):
        heads = (1, 1) if queries * keys > 20_000 else (2, 2)
        yield Trial(shape(queries, keys, heads=heads), edges, turn=turn // 2)
    yield Trial(shape(65, 65, causal=True, softcap=30.0), edges)
    yield Trial(shape(batch=2), constant_values, backward=False)
    yield Trial(shape(kv_lens=(1, 127, 128, 129)), edges, about=("kv_lens",))
    cache = shape(4, 300, heads=(1, 1), kv_lens=(15, 16, 17, 32, 33, 63, 65, 255, 256, 257))
    yield Trial(cache, edges, about=("kv_lens",), turn=0)
