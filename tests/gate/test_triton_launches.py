"""What the interpreter would hide: other configurations, races, and kernels that cannot launch."""

import shlex

import pytest
import torch
import triton

from tests.gate import autotuned, triton_kernel
from tests.gate.running import first, gate, problems_with
from tests.helpers import FAST, WITH_TESTS, cli, line_of
from tritonbench_attn.emulator.pickling import reduce_kernel
from tritonbench_attn.families.softmax.backend import make_backend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use"),
]
BAD = "forward:ROWS=64,KEYS=128,num_warps=4,num_stages=2"
CASE = "--batch 1 --n-heads 1 --seq-len 256 --d-head 64 --causal"


def backend(name):
    function, limits = autotuned.with_fault(*autotuned.KERNELS[name])
    return make_backend(function, **limits)


def command(text, name, folder):
    kernel = f"--kernel tests.gate.autotuned:{name}"
    return cli(f"{text} {kernel}", folder, save=True, env=WITH_TESTS)


def test_the_trials_are_spread_evenly_over_configurations_and_dtypes():
    rows = list(gate(backend("right"), "lengths").rows())
    assert not problems_with(rows)
    taken = [(tuple(row.autotuned), row.case.dtype) for row in rows if row.verdict]
    assert len(set(taken)) == 8
    counts = [sum(own == configs for own, _ in taken) for configs, _ in taken]
    assert max(counts) - min(counts) <= 1


def test_even_one_trial_meets_every_configuration():
    rows = gate(backend("one_bad_tile"), "causal", trial=1, dtypes=("bf16",)).rows()
    verdicts = {tuple(row.autotuned): row.verdict for row in rows}
    assert len(verdicts) == 4
    assert [configs for configs, verdict in verdicts.items() if verdict == "fail"] == [(BAD,)]


def test_a_subclass_of_the_autotuner_is_steered_too():
    class Remembering(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())

    kernel = backend("one_bad_tile")
    (tuner,) = (
        c.cell_contents for c in kernel.function.__closure__ if hasattr(c.cell_contents, "fn")
    )
    tuner.__class__ = Remembering
    assert first(gate(kernel, "causal", trial=1).rows()).autotuned == [BAD]


def test_a_failure_names_its_configuration_and_its_rerun_takes_just_that(tmp_path):
    done = command(f"check {CASE}", "one_bad_tile", tmp_path)
    assert done.code == 1
    assert "autotuned: 4 configurations of forward" in done.stdout
    assert f"config:     {BAD}" in done.stdout
    failed = next(row for row in done.rows if row["accuracy"]["verdict"] == "fail")
    again = cli(shlex.split(failed["repro"])[1:], tmp_path, save=True, env=WITH_TESTS)
    assert (again.code, [row["autotuned"] for row in again.rows]) == (1, [[BAD]])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("config", "code"), [("ROWS=128", 0), ("ROWS=7", 3), ("NO_SUCH=1", 3), ("128", 2)]
)
def test_config_narrows_them_and_one_that_matches_nothing_is_no_pass(tmp_path, config, code):
    name = "right" if code else "one_bad_tile"
    assert command(f"check {CASE} --config {config}", name, tmp_path).code == code


def test_each_config_gives_each_a_row_of_its_own(tmp_path):
    done = command(f"run {CASE} {FAST} --each-config", "one_bad_tile", tmp_path)
    verdicts = {row["backend"]: row["accuracy"]["verdict"] for row in done.rows}
    bad = f"one_bad_tile[{BAD.removeprefix('forward:')}]"
    assert (done.code, len(verdicts)) == (1, 7)
    assert {name for name, verdict in verdicts.items() if verdict != "pass"} == {
        "one_bad_tile",
        bad,
    }
    assert done.row(bad)["repro"].endswith(f"--config {BAD}")


@pytest.mark.integration
@pytest.mark.parametrize(("name", "code"), [("one_bad_tile", 1), ("right", 0)])
def test_a_run_judges_every_configuration_that_it_cannot_time(tmp_path, name, code):
    done = command(f"run {CASE} {FAST} --only {name}", name, tmp_path)
    configs = done.row(name)["autotuned"]
    assert done.code == code
    assert configs == [BAD] if code else len(configs) == 4


def test_our_own_kernels_offer_all_their_tiles_however_small_the_case():
    rows = list(gate("triton_flash", "causal", trial=1, dtypes=("bf16",)).rows())
    assert not problems_with(rows)
    assert len({name for row in rows for name in row.autotuned}) == 3 + 2 + 2


def test_a_sum_without_atomics_is_a_race_though_its_result_is_right():
    failure = first(gate(triton_kernel.racy, "features").rows())
    summary = failure.accuracy["summary"]
    assert "a race in _backward, on element 0 of `Dq`: program (1, 0, 0) loads" in summary
    assert line_of(triton_kernel.__file__, "dq_without_atomics", 1) in summary


@pytest.mark.integration
def test_run_fails_the_race_too(tmp_path):
    kernel = f"--kernel {triton_kernel.__file__}:racy"
    done = cli(f"{kernel} {CASE} {FAST} --bwd --only racy", tmp_path, save=True)
    assert (done.code, done.row("racy")["accuracy"]["summary"][:9]) == (1, "a race in")


def test_needing_zeros_from_a_load_is_a_warning_with_its_line_and_fails_only_if_strict():
    line = line_of(autotuned.__file__, "v = tl.load(at_v, has_v)")
    rows = list(gate(backend("needs_zeros"), "features").rows())
    assert not problems_with(rows)
    assert {each for row in rows for each in row.undefined_loads} == {line}
    failure = first(gate(backend("needs_zeros"), "features", strict=True).rows())
    assert line in failure.accuracy["explanation"]


def test_lanes_that_reach_no_result_raise_no_warning_even_if_strict():
    rows = list(gate(backend("right"), "features", strict=True).rows())
    assert not problems_with(rows)
    assert not any(row.undefined_loads for row in rows)


def test_a_failure_that_does_not_repeat_is_not_put_down_to_undefined_lanes():
    right, limits = autotuned.with_fault("none")
    calls = iter(range(10**6))

    def wrong_once(q, k, v):
        return right(q, k, v) + (next(calls) == 0)

    assert first(gate(make_backend(wrong_once, **limits), "features").rows())


def test_an_exception_shows_its_line_inside_the_kernel():
    failure = first(gate(backend("overruns"), "causal", trial=1).rows())
    line = line_of(autotuned.__file__, "tl.load(Q - 1)")
    assert f"raised at:  {line}: x = x + tl.load(Q - 1)" in failure.accuracy["explanation"]


def test_a_variant_that_does_not_compile_fails_without_arch_and_the_others_pass():
    rows = [row for row in gate(backend("breaks"), "features").rows() if row.status != "skipped"]
    outcomes = {(row.case.causal, row.status) for row in rows}
    assert outcomes == {(False, "ok"), (True, "error")}
    assert line_of(autotuned.__file__, "    break") in first(rows).accuracy["summary"]
    assert first(rows).raised_at == line_of(autotuned.__file__, "    break")


def test_each_config_has_to_be_taken(tmp_path):
    flags = f"check --device cpu {CASE} --config {BAD}"
    assert command(flags, "right", tmp_path).code == 0
    (tmp_path / "again").mkdir()
    done = command(f"{flags} --config backward:ROWS=64", "right", tmp_path / "again")
    assert done.code == 3 and "no autotuner took --config backward:" in done.stdout + done.stderr


def gluon_kernel():
    from triton.experimental import gluon

    @gluon.jit
    def kernel(x):
        pass

    def attention(q, k, v):
        kernel[(1,)](q)

    return attention


def swallowing():
    assembly, _ = autotuned.with_fault("assembly")

    def attention(q, k, v, *, causal=False):
        try:
            return assembly(q[:, :1], k, v, causal=True)
        except Exception:
            return torch.zeros_like(q)

    return attention


@pytest.mark.parametrize("kernel", [gluon_kernel, swallowing])
def test_what_cannot_be_interpreted_is_neither_a_pass_nor_a_failure(kernel):
    rows = list(gate(kernel(), "causal" if kernel is swallowing else "lengths", trial=1).rows())
    assert rows
    assert all(row.needs_gpu for row in rows)


def test_assembly_in_one_branch_is_exit_3(tmp_path):
    done = command("check --probe features", "assembly", tmp_path)
    assert done.code == 3
    assert "could not check all of assembly" in done.stderr


def asserts(q, k, v):
    assert q.is_cuda


def allocates(q, k, v):
    return torch.empty(3, device="cuda")


def checks_in_an_extension(q, k, v):
    raise RuntimeError("q must be a CUDA tensor")


def has_no_cpu_kernel(q, k, v):
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)


@pytest.mark.parametrize("kernel", [asserts, allocates, checks_in_an_extension, has_no_cpu_kernel])
def test_asking_for_cuda_on_a_cpu_is_no_failure(kernel):
    rows = list(gate(kernel, "lengths", trial=1).rows())
    assert rows
    assert all(row.needs_gpu and "--arch" in row.reason for row in rows)


def test_asking_for_cuda_gets_one_line(tmp_path):
    (tmp_path / "k.py").write_text("def attention(q, k, v):\n    assert q.is_cuda\n")
    done = cli("check --kernel k.py:attention --probe features,lengths", tmp_path)
    (line,) = done.stdout.split("\n\n")[1].splitlines()
    assert (done.code, "add --arch sm_90" in line) == (3, True)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "arch", "code", "text"),
    [
        (
            "bad_tile_too_large",
            "sm_86",
            0,
            "left out where it cannot launch: forward:ROWS=64,KEYS=256",
        ),
        ("all_too_large", "sm_86", 1, "no configuration is left"),
        ("fits_only_hopper", "sm_86", 1, "no configuration is left"),
        ("fits_only_hopper", "sm_90", 0, "PASS"),
        ("changes_type", "sm_90", 1, "Loop-carried variable total"),
    ],
)
def test_with_arch_each_configuration_has_to_compile_and_fit(tmp_path, name, arch, code, text):
    done = command(f"check --probe causal --trial 1 --arch {arch}", name, tmp_path)
    assert (done.code, text in " ".join(done.stdout.split())) == (code, True), done.stdout
    assert "not checked" not in done.stdout


@pytest.mark.integration
def test_a_wider_head_is_compiled_again(tmp_path):
    done = command("check --probe head_dims --dtype fp16 --arch sm_90", "too_wide", tmp_path)
    ran = {
        (row["case"]["d_head"], row["status"]) for row in done.rows if row["status"] != "skipped"
    }
    assert ran == {(64, "ok"), (256, "error")}
    assert "no configuration is left" in " ".join(done.stdout.split())


@pytest.mark.integration
def test_a_tile_too_thin_for_a_dot_is_not_taken_to_compile_as_a_larger_one_did(tmp_path):
    done = command("check --probe lengths --dtype fp16 --arch sm_90", "thin_tile", tmp_path)
    ran = {(row["case"]["seq_len_kv"] == 257, row["status"]) for row in done.rows}
    assert ran - {(False, "skipped")} == {(False, "ok"), (True, "error")}
    assert "K >= 16" in " ".join(done.stdout.split())


def test_a_kernel_may_have_a_dtypes_limits_as_a_default():
    function, arguments = reduce_kernel(torch.finfo(torch.float8_e4m3fn))
    assert function(*arguments).max == 448
