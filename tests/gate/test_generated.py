"""The generated trials: what they cover, and that they can be found again."""

import dataclasses
import itertools
import random
import re
import shlex

import pytest

from tests.gate import honest, mutants
from tests.gate.running import CPU, first, gate, problems_with
from tests.helpers import cli
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.axes import AXES
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.case import FEATURES, features_of
from tritonbench_attn.gate import step_result
from tritonbench_attn.gate.coverage import coverage_of
from tritonbench_attn.gate.covering import Gaps, Space
from tritonbench_attn.gate.generator import Generator
from tritonbench_attn.gate.in_process import ThisProcess
from tritonbench_attn.gate.kernel import Kernel
from tritonbench_attn.workloads.workload import Workload


def cases_of(kernel, **options):
    return [step.case for step in gate(kernel, "combinations", **options).plan.steps]


def test_gaps_are_counted_and_filled_as_by_enumeration():
    factors = dict.fromkeys("abcdef", ("0", "1")) | {"g": ("0", "1", "2")}
    space, rng = Space(factors, {frozenset({("a", "1"), ("b", "1")})}), random.Random(0)

    def missing(strength, settings):
        groups = itertools.combinations(factors, strength)
        wanted = (
            set(zip(g, v, strict=True))
            for g in groups
            for v in itertools.product(*map(factors.get, g))
        )
        feasible = (levels for levels in wanted if not {("a", "1"), ("b", "1")} <= levels)
        return sum(not any(levels <= row.items() for row in settings) for levels in feasible)

    gaps, settings = Gaps(space), []
    for _ in range(40):
        assert (gaps.pairs, gaps.triples) == (missing(2, settings), missing(3, settings))
        settings.append(gaps.propose(rng, lambda _: 1))
        gaps.fill(settings[-1])
        assert (settings[-1]["a"], settings[-1]["b"]) != ("1", "1")
    assert not gaps.pairs and gaps.triples < gaps.all_triples / 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "seed"), [("aten", 0), (honest.tiled_64, 1), ("triton_decode", 2)]
)
def test_every_pair_and_nearly_every_triple_is_planned(kernel, seed):
    planned = gate(kernel, "combinations", seed=seed)
    backend = BACKENDS[kernel] if isinstance(kernel, str) else make_backend(kernel, name="kernel")
    generator = Generator(Kernel(ThisProcess(backend, CPU), backend.name, Workload()), seed)
    drawn = list(generator.round(0))
    assert [step.case for step in planned.plan.steps] == [case for case, _ in drawn]
    settings = [AXES.setting_of(case, handling) for case, handling in drawn]
    gaps = Gaps(planned.plan.space, settings)
    assert gaps.all_pairs > 1000 and not gaps.pairs
    assert gaps.triples <= 0.05 * gaps.all_triples


@pytest.mark.slow
def test_exact_values_meet_each_other_and_each_feature_in_a_backward():
    steps = gate(honest.complete, "combinations").plan.steps
    dims, groups = (16, 32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256), (*range(1, 9), 16)
    pages = [2**n for n in range(10)]
    cases = [step.case for step in steps]
    assert {(c.d_head, c.group_size) for c in cases} >= set(itertools.product(dims, groups))
    assert {(c.d_head, c.page_size) for c in cases} >= set(itertools.product(dims, pages))
    assert {(c.group_size, c.page_size) for c in cases} >= set(itertools.product(groups, pages))
    trained = [step.case for step in steps if step.mode.has_backward]
    for feature in ("softcap", "sinks", "window", "dropout", "bias"):
        assert {case.d_head for case in trained if getattr(case, feature)} >= set(dims)


@pytest.mark.slow
def test_values_are_drawn_from_all_that_is_declared():
    backend = make_backend(honest.tiled_64, name="odd", head_dims=[24, 136, 320])
    cases = cases_of(backend)
    assert {case.d_head for case in cases} == {24, 136, 320}
    assert len({case.scale for case in cases}) > 30 and len({c.seq_len_kv for c in cases}) > 80


@pytest.mark.slow
def test_only_cases_that_cannot_exist_are_let_off():
    space = gate("aten", "combinations").plan.space
    assert {name: set(levels) for name, levels in space.factors.items()} == {
        name: set(factor.levels) for name, factor in AXES.factors.items()
    } | {"deterministic": {"off"}, "head dim": set(AXES.factors["head dim"].levels) - {"512"}}
    assert {frozenset(factor for factor, _ in pair) for pair in space.conflicts} == {
        *(
            frozenset(("layout", other))
            for other in ("bias", "general mask", "blocks", "score_mod", "memory")
        ),
        *(frozenset(("memory", other)) for other in ("batch", "KV heads")),
        frozenset(("dtype", "gradients")),
        frozenset(("queries", "keys")),
        frozenset(("queries", "queries x group")),
        frozenset(("head dim", "v_from_k")),
        *(frozenset(("kv_dtype", other)) for other in ("dtype", "gradients", "dropout", "memory")),
        frozenset(("v_from_k", "dropout")),
        *(frozenset(("tree", other)) for other in ("layout", "queries", "keys")),
    }


@pytest.mark.slow
def test_each_feature_of_the_table_is_reached():
    used = {name for case in cases_of("aten") for name in features_of(case)}
    assert set(FEATURES) - used == {"capture", "deterministic"}


@pytest.mark.slow
def test_the_seed_moves_the_cases_and_a_rerun_finds_each_again():
    cases = cases_of(honest.upcast, seed=5)
    assert len(set(cases) & set(cases_of(honest.upcast, seed=6))) < len(cases) / 20
    for number in (1, 77, len(cases)):
        case = cases[number - 1]
        assert cases_of(honest.upcast, seed=5, trial=number, dtypes=(case.dtype,)) == [case]


@pytest.mark.slow
def test_declared_limits_shape_the_space():
    limits = {"head_dims": [128], "gqa": False, "needs": ["kv_lens"], "contiguous": True}
    backend = make_backend(honest.tiled_64, name="narrow", fwd_only=True, **limits)
    factors = gate(backend, "combinations").plan.space.factors
    assert [factors[name] for name in ("head dim", "group", "layout", "memory", "gradients")] == [
        ("128",), ("1",), ("cache",), ("contiguous",), ("off",)
    ]  # fmt: skip


@pytest.mark.slow
def test_the_report_counts_only_what_the_kernel_really_took():
    def attention(q, k, v):
        if not (q.is_contiguous() and k.is_contiguous()) or q.shape[3] != v.shape[3]:
            raise NotImplementedError
        return honest.upcast(q, k, v)

    running = gate(attention, "combinations")
    rows = [row for step in running.plan.steps[20:70] for row in running.run(step)]
    assert not problems_with(rows) and {row.status for row in rows} == {"ok"}
    assert not any(
        {"sliced", "a narrower v", "a wider v"} & set(row.levels.values()) for row in rows
    )
    reached, feasible = coverage_of("kernel", rows, running.plan, CheckConfig())["pairs"]
    assert feasible / 2 < reached < 0.9 * feasible


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize(
    ("fault", "trigger"),
    [
        ("each row's first key is dropped", ["c.page > 128", "c.keys > 16384"]),
        (
            "each row's first key is dropped",
            {"c.left >= 0 > c.right", "c.has_packed_keys"},
        ),
        ("sinks are ignored", ["c.has_sinks", "c.is_fp8", "c.queries == 1"]),
        ("dK is lost", ["c.has_gradients", "c.dim == 112", "c.has_softcap"]),
        ("the bias is ignored", ["c.has_narrow_bias"]),
        ("the last row is zero", ["c.page == 4", "c.group == 7"]),
        ("the last row is zero", ["c.dim == 72", "c.group == 5"]),
    ],
)
def test_a_fault_where_conditions_meet_is_caught(fault, trigger):
    assert first(gate(mutants.Mutant(fault, tuple(trigger)).backend(), "combinations").rows())


@pytest.mark.slow
def test_the_benchmarks_mutants_are_seeded_and_varied():
    some = list(itertools.islice(mutants.mutants(0), 6))
    assert some == list(itertools.islice(mutants.mutants(0), 6)) and len(set(some)) == 6
    assert [len(mutant.conditions) for mutant in some] == [1, 2, 3] * 2


@pytest.mark.slow
def test_a_search_goes_on_with_new_trials_until_its_time_is_up(monkeypatch):
    running, steps = gate(honest.upcast, "fp32", minutes=1), []

    def run_step(job, step, worker):
        steps.append(step)
        return step_result.StepResult(step, [], frozenset(), None)

    monkeypatch.setattr(step_result, "run_step", run_step)
    monkeypatch.setattr("time.monotonic", lambda: len(steps))  # so each step takes a second
    list(running.rows())
    more = steps[len(running.plan.steps) :]
    assert [step.number for step in more] == list(range(1001, 1061))
    assert cases_of(honest.upcast, trial=1042) == [more[41].case] != [running.plan.steps[41].case]


@pytest.mark.slow
@pytest.mark.integration
def test_a_failure_that_a_search_finds_is_shrunk_and_can_be_rerun(tmp_path):
    def plain(q, k, v):
        raise AssertionError

    shapes = [dataclasses.astuple(case)[:7] for case in cases_of(plain, trial=1009)]
    _, heads, _, queries, keys, dim, _ = shapes[0]
    (tmp_path / "k.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention as sdpa\n"
        "def attention(q, k, v):\n"
        f"    is_it = (*q.shape[1:], k.shape[2]) == {heads, queries, dim, keys}\n"
        "    out = sdpa(q.float(), k.float(), v.float(), enable_gqa=True)\n"
        "    return (out * (1 + is_it)).to(q.dtype)\n"
    )
    flags = "check --kernel k.py:attention --device cpu --probe combinations --fail-fast"
    done = cli(f"{flags} --minutes 5", tmp_path)
    assert done.code == 1 and "trial 1009" in done.stdout and "smallest:" in done.stdout
    assert re.search(r"combinations: 100% of [\d,]+ pairs and 9\d", done.stdout)
    command = shlex.split(re.search(r"  rerun: +tritonbench-attn (.*)", done.stdout)[1])
    assert cli(shlex.join(command), tmp_path).code == 1
