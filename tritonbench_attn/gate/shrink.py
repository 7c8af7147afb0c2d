"""Finds a smaller case that fails in the same way."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials import edits

Edit = Callable[[Case], Case]


def shrink(case: Case, fails: Callable[[Case], bool], *, keep: tuple[str, ...] = ()) -> Case:
    """Greedy. `fails` ends the search by saying no to everything; features in `keep` stay on."""
    tried = {case}

    def attempt(edit: Edit) -> bool:
        nonlocal case
        with contextlib.suppress(UsageError):  # there is no such case
            smaller = edit(case)
            if smaller not in tried and all(edits.uses(smaller, feature) for feature in keep):
                tried.add(smaller)
                if fails(smaller):
                    case = smaller
                    return True
        return False

    def shorten(length: int, resize: Callable[[Case, int], Case]) -> None:
        """Bisect. Failure need not be monotonic, so powers of two and their successors go first."""
        passing = 0
        for guess in _landmarks(length):
            if attempt(lambda case: resize(case, guess)):  # noqa: B023
                length = guess
                break
            passing = guess
        while length - passing > 1:
            guess = (length + passing) // 2
            if attempt(lambda case: resize(case, guess)):  # noqa: B023
                length = guess
            else:
                passing = guess

    before = None
    while case != before:
        before = case
        for edit in _simplifications(case):
            attempt(edit)
        shorten(max(case.seq_len, case.seq_len_kv), _capped)
        shorten(case.seq_len, lambda case, n: edits.resized(case, n, case.seq_len_kv))
        shorten(case.seq_len_kv, lambda case, n: edits.resized(case, case.seq_len, n))
    return case


def _landmarks(below: int) -> list[int]:
    powers = [1 << exponent for exponent in range(4, 31)]
    return [n for n in (1, 2, 4, *(p + extra for p in powers for extra in (0, 1))) if n < below]


def _capped(case: Case, most: int) -> Case:
    return edits.resized(case, min(case.seq_len, most), min(case.seq_len_kv, most))


def _simplifications(case: Case) -> Iterator[Edit]:
    def setting(**fields: object) -> Edit:
        return lambda case: dataclasses.replace(case, **fields)  # type: ignore[arg-type]

    def keeping(sequences: slice) -> Edit:
        return lambda case: edits.with_lengths(case, case.lengths[sequences] or case.lengths)

    for b in range(min(case.batch, 4) if case.kv_lens else 1):
        yield keeping(slice(b, b + 1))
    for count in (2, 3, case.batch // 2, case.batch - 1):
        yield keeping(slice(count))
    for heads, kv_heads in ((1, 1), (2, 2), (2, 1), (case.group_size, 1), (4, 2)):
        yield lambda case, heads=heads, kv_heads=kv_heads: (  # type: ignore[misc]
            setting(n_heads=heads, n_heads_kv=kv_heads)(case) if heads < case.n_heads else case
        )
    yield from (setting(**off) for off in edits.OFF.values())
    yield lambda case: edits.stored_as(case, "dense")
    if case.d_head > 16:
        yield setting(d_head=16, d_head_v=16)
