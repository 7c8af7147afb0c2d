"""For --plugin: the real Python of FlashInfer, over stand-ins for its compiled modules."""

import importlib
import math
import os
import tempfile
from types import SimpleNamespace

import torch
from folders import use
from stand_in import StandIn

from tritonbench_attn_operators.backends import flashinfer

use("flashinfer")
workspace = tempfile.TemporaryDirectory()
os.environ["FLASHINFER_WORKSPACE_BASE"] = workspace.name
os.environ["FLASHINFER_NVCC"] = "false"  # any program will do, as nothing is compiled
library = flashinfer.LIBRARY.load()
flashinfer.LIBRARY.is_machine_code = False

CAUSAL, CUSTOM, NHD = 1, 2, 0


def _paged(starts, indices, last_page_lens, page_size):
    pages = indices.split(starts.diff().tolist())
    counts = (starts.diff() - 1) * page_size + last_page_lens
    counts = torch.where(starts.diff() == 0, 0, counts)  # whatever its last page is said to hold
    table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True)
    return {"pages": table, "key_counts": counts}


def _plan(*arguments):
    """The real kernel drops keys if it splits them under a window that is not causal."""
    causal, left, _, is_unsplit = arguments[14:18]
    assert isinstance(is_unsplit, bool)
    is_decoding = bool((arguments[3].diff() == 1).all())
    assert is_unsplit == (left >= 0 and not causal and not is_decoding)
    return [0] * 16


def _ragged_run(
    _, __, plan, q, k, v, query_starts, key_starts, out, lse, mask, layout, left, *rest
):
    assert layout == NHD
    softcap, scale = rest[7:9]
    lengths = {"query_starts": query_starts, "key_starts": key_starts}
    out.copy_(StandIn(scale, mask == CAUSAL, left, softcap=softcap, **lengths).forward(q, k, v))


def _paged_run(_, __, plan, q, k, v, query_starts, *rest):
    pages, (out, _, mask, layout, left), (softcap, scale) = rest[:3], rest[3:8], rest[15:17]
    assert layout == NHD
    lengths = {"query_starts": query_starts, **_paged(*pages, k.shape[1])}
    if k.itemsize == 1:
        k, v = (
            x.float() * scales[..., None] for x, scales in zip((k, v), rest[35:37], strict=True)
        )
    bias = _unpacked(*rest[9:11], query_starts, lengths["key_counts"]) if mask == CUSTOM else None
    kernel = StandIn(scale, mask == CAUSAL, left, softcap=softcap, **lengths)
    out.copy_(kernel.forward(q, k, v, bias))


def _pack(mask, starts, bitorder):
    """Leaves a byte for each bit."""
    return mask.to(torch.uint8), starts


def _unpacked(mask, starts, query_starts, key_counts):
    shapes = zip(query_starts.diff().tolist(), key_counts.tolist(), strict=True)
    parts = zip(mask.split(starts.diff().tolist()), shapes, strict=True)
    return [torch.where(part.view(shape) > 0, 0, -math.inf) for part, shape in parts]


def _decode_run(_, __, plan, q, k, v, *rest):
    pages, (out, _, layout, left, _, _, softcap, scale) = rest[:3], rest[3:11]
    assert layout == NHD
    kernel = StandIn(scale, left=left, softcap=softcap, **_paged(*pages, k.shape[1]))
    out.copy_(kernel.forward(q[:, None], k, v)[:, 0])


class _Latent:
    """The module of BatchMLAPagedAttentionWrapper, whose plan holds the lengths."""

    def plan(self, _, __, ___, query_starts, page_starts, key_counts, *rest):
        self.lengths = {"query_starts": query_starts, "key_counts": key_counts.cuda()}
        self.page_counts = page_starts.diff().tolist()
        return [0] * 18

    def run(self, _, __, plan, q_nope, q_pe, ckv, kpe, pages, out, lse, mask, *rest):
        _, page_size, scale, _, ckv_scale, kpe_scale = rest[:6]
        assert ckv.shape[1:] == (page_size, 512)
        v = ckv.float()[:, :, None] * ckv_scale
        k = torch.cat([v, kpe.float()[:, :, None] * kpe_scale], -1)
        table = torch.nn.utils.rnn.pad_sequence(pages.split(self.page_counts), batch_first=True)
        kernel = StandIn(scale, mask == CAUSAL, pages=table, **self.lengths)
        out.copy_(kernel.forward(torch.cat([q_nope, q_pe], -1), k, v))


def _prefill_module(*_, **__):
    return SimpleNamespace(plan=_plan, ragged_run=_ragged_run, paged_run=_paged_run)


def _decode_module(*_, **__):
    return SimpleNamespace(plan=lambda *_: [0] * 16, run=_decode_run)


library.prefill.get_batch_prefill_module = _prefill_module
library.decode.get_batch_prefill_module = _prefill_module
library.sparse.get_batch_prefill_module = _prefill_module
library.decode.get_batch_decode_module = _decode_module
library.prefill.segment_packbits = _pack
for kernels in ("fa2", "fa3"):
    module = importlib.import_module(f"flashinfer.mla._batch_mla._backends.{kernels}_backend")
    module.get_batch_mla_module = lambda *_, **__: _Latent()
