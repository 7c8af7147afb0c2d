"""32-bit offsets are tried by default, and a trial that could not have failed is no pass."""

import pytest
import torch
import triton
import triton.language as tl

from tests.gate import honest
from tests.gate.complete import Complete
from tests.gate.running import first, gate, problems_with
from tritonbench_attn import check
from tritonbench_attn.families.softmax.backend import make_backend

pytestmark = pytest.mark.slow


@triton.jit
def _gather(source, target, strides, rows, WIDTH: tl.constexpr, INDEX: tl.constexpr):
    """Copies 64 rows of one head. Offsets within the tile are 32 bits wide, as is usual."""
    tile, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = batch.to(INDEX) * strides[0] + head.to(INDEX) * strides[1]
    start += (tile * 64).to(INDEX) * strides[2]
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, WIDTH)
    is_there = tile * 64 + row < rows
    values = tl.load(source + start.to(tl.int64) + (row * strides[2] + column), is_there, 0)
    first = (batch * tl.num_programs(1) + head) * rows + tile * 64
    tl.store(target + (first + row) * WIDTH + column, values, is_there)


def reading_with(index, before=lambda x: x):
    def gathered(x):
        compact = torch.empty(x.shape, dtype=x.dtype)
        grid = triton.cdiv(x.shape[2], 64), x.shape[1], x.shape[0]
        _gather[grid](x, compact, x.stride(), x.shape[2], x.shape[3], index)
        return compact

    def attention(q, k, v):
        return honest.upcast(*(gathered(before(x)) for x in (q, k, v)))

    return make_backend(attention, name="kernel", fwd_only=True)


def verdicts(kernel):
    return [row.verdict for row in gate(kernel, "offsets").rows() if row.verdict]


def test_the_default_level_has_the_probe():
    assert "offsets" in {step.probe for step in gate(honest.upcast).plan.steps}


def test_64_bits_pass_signed_32_bits_fail_and_unsigned_ones_fail_past_2_to_the_32():
    assert verdicts(reading_with(tl.int64)) == ["pass"] * 8
    assert verdicts(reading_with(tl.int32)) == ["fail"] * 8
    assert verdicts(reading_with(tl.uint32)) == ["pass"] + ["fail"] * 7


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.clone, lambda x: x * 1])
def test_a_kernel_that_is_given_copies_is_reported_as_not_checked(copy):
    kernel = reading_with(tl.int32, copy)
    assert verdicts(kernel) == []


def test_the_report_of_a_pass_says_so():
    report = check(honest.upcast, device="cpu", probes=["offsets", "unwritten"])
    assert "not checked: 32-bit offsets into the tensors that it copies first" in report


@pytest.mark.parametrize(
    ("name", "axis", "says"),
    [
        ("k", 0, "pages of k, v"),
        ("q", 2, "rows of q"),
        ("bias", 1, "heads of bias"),
        ("mask", 2, "rows of mask"),
    ],
)
def test_a_32_bit_offset_into_any_tensor_is_caught(name, axis, says):
    class Wraps(Complete):
        def begin(self, call):
            tensor = getattr(call, name)
            if tensor is not None and (name != "k" or call.page_table is not None):
                stride = tensor.stride(axis)
                index = torch.arange(tensor.shape[axis]) * stride % 2**31 // stride
                setattr(call, name, tensor.index_select(axis, index))

    assert says in first(gate(Wraps(), "offsets").rows()).accuracy["summary"]


def test_far_apart_tensors_fail_no_honest_kernel():
    backend = make_backend(honest.complete, name="kernel", kv_dtypes=["fp8"])
    assert all(row.unchecked or row.verdict == "pass" for row in gate(backend, "offsets").rows())
    assert not problems_with(gate("sdpa_flash", "offsets").rows(), ("pass", "imprecise"))
