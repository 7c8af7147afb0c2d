"""Each pattern by which programs share memory is either a race or not, whatever its result."""

import pytest
import torch
import triton
import triton.language as tl

from tests.helpers import line_of
from tritonbench_attn.errors import NeedsGpuError
from tritonbench_attn.launches.launch_log import LaunchLog, recording

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use"),
]
if triton.knobs.runtime.interpret:
    from tritonbench_attn.emulator.repairs import races


@triton.jit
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
        free = tl.zeros((), flags.dtype.element_ty)
        while tl.atomic_cas(flags, free, free + 1, sem=order) == 1:
            pass
        tl.store(shared, tl.load(shared) + 1)
        tl.atomic_xchg(flags, free, sem=order)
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
        while tl.atomic_xchg(flags + me, 1) == 1:
            pass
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


@triton.jit
def merge(data, alias, flags, HOW: tl.constexpr):
    """Each program stores its part and counts itself. One of them then reads the first part."""
    me, lanes = tl.program_id(0), tl.arange(0, 4)
    first, result = data + lanes, data + 12 + lanes
    tl.store(data + 4 * me + lanes, me + 1.0)
    order: tl.constexpr = "release" if HOW == "without acquiring" else "acq_rel"
    scope: tl.constexpr = "cta" if HOW == "within its own program" else "gpu"
    ticket = tl.atomic_add(flags, 1, sem=order, scope=scope)
    if HOW == "by a mask":
        is_last = (ticket + lanes * 0)[:, None] == 2
        tl.store(result[:, None], tl.load(first[:, None], is_last, 0.0), is_last)
    elif HOW == "by an address":
        place = tl.where(ticket == 2, 0, 4 * me)
        tl.store(data + 4 * me + lanes, tl.load(first + place + 0), me == 2)
    elif HOW == "by a loop":
        for _ in range(ticket.to(tl.int32) // 2):
            tl.store(result, tl.load(first))
    elif HOW == "by a reduction":
        if tl.max(ticket + lanes) == 5 and me >= 0:
            tl.store(result, tl.load(first))
    elif HOW == "by returning":
        if ticket != 2:
            return
        tl.store(result, tl.load(first))
    elif HOW == "by a variable":
        is_last = True
        if ticket != 2:
            is_last = False
        if is_last:
            tl.store(result, tl.load(first))
    elif HOW == "without acquiring" or HOW == "within its own program":
        if ticket == 2:
            tl.store(result, tl.load(first))
    else:
        if HOW == "the ticket is stored":
            tl.store(data + 4 * me + 1, ticket + me + 1.0, me > 0)
        elif HOW == "the ticket only resets the counter":
            if ticket == 2:
                tl.store(flags, 0)
        elif HOW == "the ticket masks something else":
            tl.store(flags, 0, ticket == 2)
        elif HOW == "after waiting for a count":
            while me == 2 and tl.load(flags, volatile=True) < 3:
                pass
        if me == 2:
            tl.store(result, tl.load(first))


def race_in(kernel, how, dtype=torch.float32, flags=torch.int32):
    data = torch.zeros(16, dtype=dtype)
    with recording(LaunchLog()) as log:
        kernel[(3,)](data, data[:], torch.zeros(3, dtype=flags), how)
    return log.race and log.race.description


SAFE = ["own rows", "masked off", "the same value", "atomic sums", "a lock", "the last one sums"]
RACY = [
    *("plain sums", "other values", "read by a later one", "overwritten by a later one"),
    *("through another argument", "read by all, written by the last", "set up by the first"),
    *("a relaxed lock", "a lock each", "counted before the store"),
]


@pytest.mark.parametrize(
    ("dtype", "flags"), [(torch.float32, torch.int32), (torch.bfloat16, torch.float32)]
)
@pytest.mark.parametrize("how", SAFE + RACY)
def test_only_races_are_races_at_the_first_launch_and_at_later_ones(how, dtype, flags):
    assert [bool(race_in(share, how, dtype, flags)) for _ in range(2)] == [how in RACY] * 2


LEARNED = [
    *("by a mask", "by an address", "by a loop", "by a reduction", "by returning"),
    *("by a variable", "after waiting for a count"),
]
NOT_LEARNED = [
    *("the ticket is dropped", "the ticket is stored", "the ticket only resets the counter"),
    *("the ticket masks something else", "without acquiring", "within its own program"),
]


@pytest.mark.parametrize("flags", [torch.int32, torch.float32])
@pytest.mark.parametrize("how", LEARNED + NOT_LEARNED)
def test_an_atomic_orders_only_what_its_result_decides(how, flags):
    for _ in range(2):  # the checked path, then the shortcuts
        race = race_in(merge, how, flags=flags)
        assert "element 0 of `data`" in race if how in NOT_LEARNED else race is None


@triton.jit
def read_then_write(data, WRITES: tl.constexpr):
    seen = tl.load(data + tl.arange(0, 4))
    if WRITES and tl.program_id(0) == 2:
        tl.store(data + tl.arange(0, 4), seen + 1)


@pytest.mark.parametrize("most_waiting", [0, 100])
def test_a_race_is_found_after_launches_that_only_read(monkeypatch, most_waiting):
    monkeypatch.setattr(races, "_MOST_WAITING_LANES", most_waiting)
    for writes in (False, True):
        with recording(LaunchLog()) as log:
            read_then_write[(3,)](torch.zeros(4), writes)
        assert bool(log.race) == writes


def test_a_race_names_the_kernel_the_lines_and_both_programs():
    at = line_of(__file__, 'HOW == "plain sums"', 1)
    assert race_in(share, "plain sums") == (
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
        race_in(share, "waits for the last")
