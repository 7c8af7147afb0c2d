import json
import math
import random
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.families.softmax import naive
from tests.workloads.common import cases, ids, problems, refusal
from tritonbench_attn import UsageError, capture
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.workloads.capturing import recorder
from tritonbench_attn.workloads.rerun import problem_flags

# Written by the first release. Never regenerate it: every later release must read it.
VERSION_1 = Path(__file__).parent / "capture_v1.safetensors"
PINNED = [
    ("flash_attention", "b1-h2x1-s3-d4-fp32-causal-capture.257016c67f75"),
    (
        "decoding_attention",
        "b2-h1-s1x3-d4-fp32-causal-scale0.25-fullbias-kv3_2-capture.05c59728eaef",
    ),
]
ROW, KEY = torch.arange(6)[:, None], torch.arange(6)
CAUSAL = KEY <= ROW


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls.safetensors"


def qkv(queries=6, keys=6, kv_heads=2, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(2, 2, queries, 4), *[(2, kv_heads, keys, 4)] * 2]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def per_sequence(*values):
    return torch.tensor(values)[:, None, None, None]


def additive(keep, hidden=-math.inf):
    return torch.where(keep, 0.0, hidden)


def replayed(path, out):
    """The id of the file's one case, once its answer has been held to the recorded call's."""
    (case,) = cases(f"--inputs {path}")
    ours = naive.attention(make_inputs(case, "cpu"))["out"]
    torch.testing.assert_close(ours.float(), out.reshape(ours.shape), atol=1e-5, rtol=1e-5)
    return case.id.partition("-capture")[0].replace("-d4-fp32", "").removeprefix("b2-")


@pytest.mark.parametrize(
    ("sizes", "keywords", "expected"),
    [
        ((), {"scale": 0.5}, "h2-s6"),
        ((6, 6, 1), {"is_causal": True, "enable_gqa": True, "scale": 2}, "h2x1-s6-causal-scale2"),
        ((3, 6), {"is_causal": True}, "h2-s3-causal"),
        ((6, 4), {"is_causal": True}, "h2-s6x4-wininf_2"),
        ((3, 6), {"attn_mask": causal_lower_right(3, 6)}, "h2-s3x6-causal"),
        ((3, 6), {"attn_mask": causal_upper_left(3, 6)}, "h2-s3-causal"),
        ((1, 6), {}, "h2-s1x6-causal-kv6_6"),
        ((), {"attn_mask": additive(CAUSAL, torch.finfo().min)}, "h2-s6-causal"),
        ((), {"attn_mask": CAUSAL & (ROW - KEY < 3)}, "h2-s6-causal-win2_0"),
        ((), {"attn_mask": (ROW - KEY).abs() < 2}, "h2-s6-win1_1"),
        ((), {"attn_mask": CAUSAL | (KEY < 3)}, "h2-s6-prefix3"),
        ((), {"attn_mask": CAUSAL & (ROW // 4 == KEY // 4)}, "h2-s6-causal-docs4_2"),
        ((), {"attn_mask": per_sequence(6, 2) > KEY}, "h2-s6-kv6_2"),
        ((), {"attn_mask": CAUSAL & (per_sequence(0, 2) <= KEY)}, "h2-s6-causal-kv6_4"),
        ((), {"attn_mask": additive(CAUSAL) + (ROW * KEY).sin()}, "h2-s6-causal-fullbias"),
        ((), {"attn_mask": additive(per_sequence(0, 2) <= KEY) + KEY}, "h2-s6-fullbias-kv6_4"),
    ],
)
def test_a_call_becomes_the_case_that_equals_it(path, sizes, keywords, expected):
    with capture(path):
        out = sdpa(*qkv(*sizes), **keywords)
    assert replayed(path, out) == expected


def test_any_mask_is_either_exact_or_refused(path):
    outcomes = set()
    for seed in range(80):
        rng = random.Random(seed)
        queries, keys = rng.randint(1, 4), rng.randint(1, 5)
        row, key = torch.arange(queries)[:, None], torch.arange(keys)
        first, stop = (per_sequence(*rng.choices(ends, k=2)) for ends in ((0, 0, 1), (2, 5, 5)))
        reach = (key - row >= rng.randint(-5, 1)) & (key - row <= rng.randint(-1, 5))
        try:
            with capture(path, overwrite=True):
                out = sdpa(*qkv(queries, keys), attn_mask=reach & (key >= first) & (key < stop))
        except UsageError as error:
            assert "its mask" in str(error)
            outcomes.add("refused")
        else:
            outcomes.add(replayed(path, out))
    assert "refused" in outcomes and len(outcomes) > 20


@pytest.mark.parametrize("shape", [(5, 4), (3, 5, 4), (2, 3, 2, 5, 4)])
def test_any_number_of_leading_dims(path, shape):
    with capture(path):
        out = sdpa(*torch.randn(3, *shape), is_causal=True)
    assert replayed(path, out).endswith("s5-causal")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: sdpa(*qkv(), attn_mask=(ROW + KEY) % 2 == 0), "arbitrary"),
        (lambda: sdpa(*qkv(), attn_mask=torch.stack([CAUSAL, CAUSAL.T])), "between heads"),
        (lambda: sdpa(*qkv(), attn_mask=CAUSAL & (per_sequence(6, 2) > KEY)), "pad on the left"),
        (lambda: sdpa(*qkv(), attn_mask=additive(KEY < ROW, torch.finfo().min)), "wholly masked"),
        (lambda: sdpa(*qkv(dtype=torch.bfloat16), attn_mask=torch.rand(6, 6)), "cannot be held"),
        (lambda: sdpa(*qkv(dtype=torch.float64)), "float64"),
        (lambda: sdpa(*(tensor / 0 for tensor in qkv())), "q holds NaN or infinity"),
        (lambda: torch.nn.MultiheadAttention(4, 2)(*torch.randn(3, 5, 4)), "need_weights=False"),
    ],
)
def test_a_call_that_no_case_equals_is_left_out_by_name(path, call, cause):
    with pytest.warns(match=f"call 0: .*{cause}"), capture(path):
        call()
        sdpa(*qkv())
    assert [case.label for case in cases(f"--inputs {path}")] == ["call 1"]


@pytest.mark.slow
def test_torchs_own_layers_are_seen_and_left_unchanged(path):
    layer, x = (
        torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(),
        torch.randn(3, 5, 8),
    )
    with torch.no_grad(), capture(path):
        out = torch.compile(layer)(x)
    torch.testing.assert_close(out, layer(x))
    assert ids(f"--inputs {path}")[0].startswith("b3-h2-s5-d4-fp32")
    assert torch.nn.functional.scaled_dot_product_attention is sdpa


def test_training_under_autocast_is_recorded_as_it_ran(path):
    q, k, v = (tensor.requires_grad_() for tensor in qkv())
    with capture(path), torch.autocast("cpu"):
        sdpa(q, k, v, dropout_p=0.25).sum().backward()
    (case,) = cases(f"--inputs {path}")
    assert (case.dtype, case.dropout) == ("bf16", 0.25) and q.grad is not None


def test_another_kernels_call_is_recorded_by_hand(path):
    (q, k, v), sinks, slopes = qkv(), torch.tensor([1.0, 2.0]), torch.tensor([0.3, 0.7])
    k[1, :, 2:] = math.nan
    with capture(path) as record:
        record(q, k, v, softcap=3, sinks=sinks, alibi_slopes=slopes, kv_lens=torch.tensor([6, 2]))
        expected = q.clone()
        q.zero_()
    (case,) = cases(f"--inputs {path}")
    assert case.id.startswith("b2-h2-s6-d4-fp32-cap3-alibi-sinks-kv6_2")
    tensors = make_inputs(case, "cpu").tensors
    for name, tensor in {"q": expected, "sinks": sinks, "alibi_slopes": slopes}.items():
        assert torch.equal(tensors[name], tensor)


def test_a_file_is_never_overwritten_silently_or_left_in_part(path):
    path.write_text("precious")
    with pytest.raises(UsageError, match="exists"), capture(path):
        pytest.fail("the block ran")
    with pytest.raises(KeyError), capture(path, overwrite=True):
        sdpa(*qkv())
        raise KeyError
    with pytest.raises(UsageError, match="no attention call"), capture(path, overwrite=True):
        pass
    assert path.read_text() == "precious" and list(path.parent.iterdir()) == [path]
    with pytest.raises(UsageError, match="cannot write"), capture(path / "below"):
        pytest.fail("the block ran")


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_capture(path):
    with pytest.raises(UsageError, match="appeared meanwhile"), capture(path):
        sdpa(*qkv())
        path.write_text("theirs")
    (spare,) = set(path.parent.iterdir()) - {path}
    assert path.read_text() == "theirs" and len(cases(f"--inputs {spare}")) == 1


def test_recording_stops_at_its_limit_and_keeps_what_it_has(path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_CAPTURE_BYTES", 2000)
    with pytest.warns(match="limit"), capture(path):
        sdpa(*qkv())
        sdpa(*qkv())
    assert len(cases(f"--inputs {path}")) == 1


def test_the_id_follows_the_tensors_and_not_the_file(path):
    q, k, v = qkv()
    with capture(path):
        for values in (v, v, v + 1e-6):
            sdpa(q, k, values)
    before = ids(f"--inputs {path}")
    assert len(before) == 2 and ids(f"--inputs {path.rename(path.with_name('a:1'))}") == before


def test_a_file_of_version_1_reads_as_it_always_has():
    found = problems(f"--inputs {VERSION_1}")
    assert [(problem.op, problem.case.id) for problem in found] == PINNED
    stored = load_file(VERSION_1)
    for number, problem in enumerate(found):
        ours = naive.attention(make_inputs(problem.case, "cpu"))["out"]
        torch.testing.assert_close(ours.float(), stored[f"{number}.out"])
        assert problems(problem_flags(problem)) == [problem]
        assert problems(["--case", json.dumps(problem.case.to_dict())]) == [problem]


def test_dtype_converts_a_capture_unless_that_overflows(path):
    assert {case.dtype for case in cases(f"--inputs {VERSION_1} --dtype bf16")} == {"bf16"}
    with capture(path):
        sdpa(*(1e5 * tensor for tensor in qkv()))
    assert "overflows fp16" in refusal(f"--inputs {path} --dtype fp16")


def with_case(**fields):
    def change(tensors, metadata):
        calls = json.loads(metadata["calls"])
        calls[0]["case"] |= fields
        metadata["calls"] = json.dumps(calls)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, metadata: tensors["0.v"].add_(1), "call 0: its tensors are damaged"),
        (lambda tensors, metadata: tensors.pop("0.k"), "0.k"),
        (lambda tensors, metadata: metadata.pop("format"), "not a capture"),
        (lambda tensors, metadata: metadata.update(version="2"), "needs a later release"),
        (lambda tensors, metadata: metadata.update(calls="[1]"), "lists no calls"),
        (with_case(seq_len=99), "do not fit"),
        (with_case(rope=True), "unknown field 'rope'"),
        (with_case(mask_mod={"location": "mods.py:f", "digest": "0"}), "names no code"),
    ],
)
def test_a_changed_file_is_refused(path, change, cause):
    with safe_open(VERSION_1, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(VERSION_1).items()}
    change(tensors, metadata)
    save_file(tensors, path, metadata)
    assert cause in refusal(f"--inputs {path}")


def test_other_bad_inputs(path):
    assert "no such file" in refusal(f"--inputs {path}")
    path.write_bytes(VERSION_1.read_bytes()[:-8])
    assert "not a readable safetensors file" in refusal(f"--inputs {path}")
    assert "no call 7" in refusal(f"--inputs {VERSION_1}:7")
    assert "--seq-len conflicts with --inputs" in refusal(f"--inputs {VERSION_1} --seq-len 4")
