"""A kernel that leaves out some heads or sequences once the lengths are large."""

import pytest

from tests.gate import honest
from tests.gate.running import first, gate
from tests.helpers import FAST, WITH_TESTS, cli

pytestmark = pytest.mark.slow


def skipping(axis, is_long):
    def attention(q, k, v):
        out = honest.upcast(q.float(), k.float(), v.float()).to(q.dtype)
        if is_long(q.shape[2], k.shape[2]):
            out = out.clone()
            out.movedim(axis, 0)[1:-1] = 0
        return out

    return attention


middle_heads = skipping(1, lambda queries, keys: min(queries, keys) >= 2048)


@pytest.mark.parametrize(
    "kernel",
    [middle_heads, skipping(0, lambda q, _: q >= 2048), skipping(1, lambda _, keys: keys >= 4096)],
)
def test_the_gates_own_trials_catch_it(kernel):
    assert first(gate(kernel, "long").rows())


@pytest.mark.integration
@pytest.mark.parametrize("command", [f"run {FAST} --only mine", "check --fwd-no-grad"])
def test_a_large_case_catches_it(command, tmp_path):
    case = "--device cpu --batch 1 --n-heads 6 --seq-len 2048 --d-head 16"
    kernel = "--kernel mine=tests.gate.test_long_heads:middle_heads"
    done = cli(f"{command} {kernel} {case}", tmp_path, save=True, env=WITH_TESTS)
    assert done.code == 1 and 0 < done.rows[0]["accuracy"]["tensors"]["out"]["worst"]["head"] < 5
