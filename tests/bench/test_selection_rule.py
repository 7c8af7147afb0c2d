"""Every cell of the selection rule, through the real command line."""

import re

import pytest

from tests.helpers import FAST, ROOT, TINY, cli

pytestmark = [pytest.mark.slow, pytest.mark.integration]
FORWARD, BACKWARD = ["fwd", "fwd_no_grad"], ["bwd", "fwd_bwd"]
KERNELS = " ".join(
    f"--kernel tests.bench.kernels:{name}" for name in ("honest", "no_backward", "has_one_anyway")
)


def run(tmp_path_factory, arguments):
    folder = tmp_path_factory.mktemp("selection")
    command = f"{KERNELS} {TINY} {FAST} --mode {','.join(FORWARD + BACKWARD)} {arguments}"
    return cli(command, folder, save=True, env={"PYTHONPATH": str(ROOT)})


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    return run(tmp_path_factory, "")


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    return run(tmp_path_factory, "--only honest,no_backward,has_one_anyway")


def assert_ran(row, *, forced=False):
    assert (row["status"], row["accuracy"]["verdict"], row["forced"]) == ("ok", "pass", forced)
    assert row["latency_ms"] > 0
    gradients = {"dq", "dk", "dv"} if row["mode"] in BACKWARD else set()
    assert set(row["accuracy"]["tensors"]) == {"out", *gradients}


def test_a_backend_with_a_backward_always_runs(unnamed, named):
    for mode in FORWARD + BACKWARD:
        assert_ran(unnamed.row("honest", mode=mode))
        assert_ran(named.row("honest", mode=mode))


def test_fwd_only_runs_forward_modes(unnamed, named):
    for mode in FORWARD:
        assert_ran(unnamed.row("no_backward", mode=mode))
        assert_ran(named.row("no_backward", mode=mode))


def test_fwd_only_is_skipped_in_backward_modes_and_says_so(unnamed):
    for mode in BACKWARD:
        for name in ("no_backward", "has_one_anyway"):
            row = unnamed.row(name, mode=mode)
            assert (row["status"], row["forced"], row["latency_ms"]) == ("skipped", False, None)
            assert "fwd_only" in row["reason"]
    assert "fwd_only" in unnamed.stdout
    assert unnamed.code == 0


def test_a_forced_backward_that_works_is_checked_and_timed(named):
    for mode in BACKWARD:
        assert_ran(named.row("has_one_anyway", mode=mode), forced=True)


def test_a_forced_backward_that_does_not_work_is_an_error(named):
    for mode in BACKWARD:
        row = named.row("no_backward", mode=mode)
        assert (row["status"], row["forced"], row["accuracy"]) == ("error", True, None)
        assert "fwd_only" in row["reason"] and "does not require grad" in row["reason"]
    assert named.code == 3


def test_a_kernel_gets_the_baseline_unless_only_is_given(unnamed, named):
    assert unnamed.row("honest", mode="fwd")["baseline"] == "aten"
    assert "aten" not in {row["backend"] for row in named.rows}


def test_a_kernel_is_shown_beside_sdpa(unnamed, named):
    assert_ran(unnamed.row("sdpa", mode="fwd"))
    assert "vs sdpa" in unnamed.stdout
    assert "sdpa" not in {row["backend"] for row in named.rows}


def planned(flags, folder):
    """Which of some telling names the plan has."""
    (folder / "k.py").write_text(
        "from tritonbench_attn import register_backend\n"
        "def mine(q, k, v): ...\n"
        "@register_backend\n"
        "def unasked(q, k, v): ...\n"
    )
    done = cli(f"--dry-run --device cpu --kernel k.py:mine {flags}", folder)
    assert done.code == 0, done.stderr
    names = {"mine", "unasked", "aten", "sdpa", "sdpa_math", "flash_v2"}
    return names & set(re.findall(r"\w+", done.stdout))


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--suite smoke", {"mine", "aten", "sdpa", "sdpa_math", "flash_v2"}),
        ("--suite smoke --only sdpa_math", {"mine", "sdpa_math"}),
        ("--baseline aten --max-slowdown 5", {"mine", "aten"}),
    ],
)
def test_the_libraries_beside_a_kernel(tmp_path, flags, names):
    assert planned(flags, tmp_path) == names
