"""Autotuning may choose any configuration, so every one must be right."""

import pytest
import torch

from tests.operators.kernels.judging import DEVICE, assert_passes, inputs_for
from tritonbench_attn_operators.kernels import configs, tuning
from tritonbench_attn_operators.kernels.flash import flash_attention

BACKEND_OF = {"flash_forward_tma": "triton_flash_tma", "decode_split": "triton_decode"}
# Long enough for inner tiles and both edges at the largest tile.
BANDED = {"n_heads_kv": 1, "seq_len": 261, "seq_len_kv": 420, "window": (330, 3)}
DECODING = {"n_heads": 8, "n_heads_kv": 1, "seq_len": 9, "seq_len_kv": 600, "causal": True}


def shipped(tables):
    return [
        (kernel, dim, configs.Tile(*tile))
        for table in tables
        for kernel, lists in table.items()
        for dim, tiles in lists.items()
        for tile in tiles
    ]


def assert_passes_with(monkeypatch, kernel, tile, **fields):
    candidates = configs.candidates
    monkeypatch.setattr(
        configs,
        "candidates",
        lambda name, *a, **k: (tile,) if name == kernel else candidates(name, *a, **k)[:1],
    )
    shape = DECODING if kernel == "decode_split" else BANDED
    assert_passes(BACKEND_OF.get(kernel, "triton_flash"), inputs_for(**shape | fields))
    assert tuning.chosen[kernel] == tile


EVERY_TABLE = [
    *configs.TABLES.values(),
    *configs.POINTER_TABLES.values(),
    {"flash_forward_tma": configs._FP8},
    dict.fromkeys(configs.TABLES["sm_80"], configs._FP32),
]
SHAPES = sorted({(kernel, *tile[:2]) for kernel, _, tile in shipped(EVERY_TABLE)})


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="the next test covers this GPU's own")
@pytest.mark.parametrize(("kernel", "queries", "keys"), SHAPES)
def test_every_tile_shape_in_the_interpreter(monkeypatch, kernel, queries, keys):
    # Warps and stages mean nothing to the interpreter. A cache length selects the pointer path.
    fields = {} if kernel in BACKEND_OF else {"kv_lens": (419,)}
    assert_passes_with(monkeypatch, kernel, configs.Tile(queries, keys, 4, 1), **fields)


def configs_of_this_gpu():
    if DEVICE.type != "cuda":
        return [(None, None, None, None)]
    family = tuning.gpu_of(DEVICE).family
    own = [(*config, False) for config in shipped([configs.TABLES[family]])]
    if family in configs.POINTER_TABLES:
        own += [(*config, True) for config in shipped([configs.POINTER_TABLES[family]])]
    return own


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(("kernel", "dim", "tile", "pointers"), configs_of_this_gpu(), ids=str)
def test_every_configuration_on_this_gpu(monkeypatch, kernel, dim, tile, pointers, dtype):
    fields = {"kv_lens": (419,)} if pointers else {}
    assert_passes_with(
        monkeypatch, kernel, tile, d_head=dim, d_head_v=min(dim, 512), dtype=dtype, **fields
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton_flash", "triton_flash_tma"])
def test_autotuning_leaves_the_answer_right(monkeypatch, name):
    monkeypatch.setattr(tuning, "MIN_PAIRS_TO_TUNE", 0)
    assert_passes(name, inputs_for(seq_len=600, d_head=64, causal=True))


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_go_to_the_tensors_device():
    tensors = inputs_for().tensors
    elsewhere = flash_attention(**{name: tensor.to("cuda:1") for name, tensor in tensors.items()})
    torch.testing.assert_close(elsewhere.to(DEVICE), flash_attention(**tensors))
