"""Each pattern by which programs share memory is either a race or not, whatever its result."""

import pytest
import torch
import triton
import triton.language as tl

from tests.helpers import line_of
from tritonbench_attn.errors import NeedsGpuError
from tritonbench_attn.launches.launch_log import LaunchLog, recording

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use")


def share(data, alias, flags, HOW: tl.constexpr):
    me, lanes = tl.program_id(0), tl.arange(0, 4)
    own, shared = data + 4 * me + lanes, data + 12 + lanes
    if HOW == "own rows":
        tl.store(own, tl.load(own) + tl.load(shared))
    elif HOW == "masked off":
        tl.store(shared, me + 1.0, mask=lanes == me)
    elif HOW == "the same value":
        tl.store(shared, tl.where(lanes == 0, float("nan"), 7.0))
        tl.store(own, tl.load(shared))
    elif HOW == "atomic sums":
        tl.atomic_add(shared, 1.0)
    elif HOW == "a lock" or HOW == "a relaxed lock":
        order: tl.constexpr = "acq_rel" if HOW == "a lock" else "relaxed"
        while tl.atomic_cas(flags, 0, 1, sem=order) == 1:
            pass
        tl.store(shared, tl.load(shared) + 1)
        tl.atomic_xchg(flags, 0, sem=order)
    elif HOW == "the last one sums":
        tl.store(own, me + 1.0)
        if tl.atomic_add(flags, 1) == 2:
            tl.store(shared, tl.load(data + lanes) + tl.load(data + 4 + lanes))
            tl.store(flags, 0)
    elif HOW == "counted before the store":
        is_last = tl.atomic_add(flags, 1) == 2
        tl.store(own, me + 1.0)
        if is_last:
            tl.store(shared, tl.load(data + lanes))
    elif HOW == "a lock each":
        tl.atomic_cas(flags + me, 0, 1)
        tl.store(shared, tl.load(shared) + 1)
        tl.atomic_xchg(flags + me, 0)
    elif HOW == "plain sums":
        tl.store(shared, tl.load(shared) + 1)
    elif HOW == "other values":
        tl.store(shared, me + 1.0)
    elif HOW == "read by a later one":
        tl.store(own, tl.load(data + lanes) + 1)
    elif HOW == "overwritten by a later one":
        tl.store(own, tl.load(own + 4) + 1)
    elif HOW == "through another argument":
        tl.store(alias + 4 * me + lanes, tl.load(own + 4) + 1)
    elif HOW == "read by all, written by the last":
        seen = tl.load(shared)
        if me == 2:
            tl.store(shared, seen + 1)
    elif HOW == "set up by the first":
        if me == 0:
            tl.store(shared, 5.0)
        tl.atomic_add(shared, 1.0)
    elif HOW == "waits for the last":
        while me == 0 and tl.load(flags, volatile=True) == 0:
            pass


def race_in(kernel, how, dtype=torch.float32):
    data = torch.zeros(16, dtype=dtype)
    with recording(LaunchLog()) as log:
        kernel[(3,)](data, data[:], torch.zeros(3, dtype=torch.int32), how)
    return log.race


def fresh():
    """Nothing is known yet of the arguments that it writes."""
    copy = type(share)(share.__code__, share.__globals__)
    copy.__annotations__ = share.__annotations__
    return triton.jit(copy)


SAFE = ["own rows", "masked off", "the same value", "atomic sums", "a lock", "the last one sums"]
RACY = [
    *("plain sums", "other values", "read by a later one", "overwritten by a later one"),
    *("through another argument", "read by all, written by the last", "set up by the first"),
    *("a relaxed lock", "a lock each", "counted before the store"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", SAFE + RACY)
def test_only_races_are_races_at_the_first_launch_and_at_later_ones(how, dtype):
    kernel = fresh()
    assert [bool(race_in(kernel, how, dtype)) for _ in range(2)] == [how in RACY] * 2


def test_a_race_names_the_kernel_the_lines_and_both_programs():
    at = line_of(__file__, 'HOW == "plain sums"', 1)
    assert race_in(fresh(), "plain sums") == (
        f"a race in share, on element 12 of `data`: program (1, 0, 0) loads it at {at}, and "
        f"program (0, 0, 0) stores it at {at}, with no atomic to order them"
    )


@triton.jit
def overlapping_tiles(a, b, out):
    rows, columns = 7 * tl.program_id(0) + tl.arange(0, 16)[:, None], tl.arange(0, 64)
    product = tl.dot(tl.load(a + 64 * rows + columns), tl.load(b + 64 * columns[:, None] + columns))
    tl.store(out + 64 * rows + columns, product)


def test_a_row_that_two_programs_compute_is_the_same_wherever_it_lies_in_their_tiles():
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).half()
    with recording(LaunchLog()) as log:
        overlapping_tiles[(7,)](a, b, torch.zeros(64, 64))
    assert log.race is None


def test_waiting_for_a_later_program_needs_a_gpu_and_is_no_hang():
    with pytest.raises(NeedsGpuError, match="waits for a later one"):
        race_in(fresh(), "waits for the last")
