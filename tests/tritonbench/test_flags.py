import functools
import shlex

import pytest

from tests.helpers import FAST, TINY, cli
from tritonbench_attn.backends.aliases import OURS
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.bench.sampler import Sampler, Series
from tritonbench_attn.bench.side_by_side import policy_of
from tritonbench_attn.bench.timers import Reading
from tritonbench_attn.cli import run
from tritonbench_attn.cli.main import main
from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.errors import UsageError
from tritonbench_attn.tritonbench import flags
from tritonbench_attn.tritonbench.run_config import read_run_config
from tritonbench_attn.workloads.build import build_problems


def translated(arguments):
    parser = Parser("run")
    run.add_arguments(parser)
    args = parser.parse(shlex.split(arguments))
    config = run.config_from(args)
    return config, list(flags.notices(args.flags, config))


def test_their_spellings_become_ours():
    config, notices = translated(
        "--op decoding_attention --head-q 8 --head-kv 2 --head-d 64 --seq-len-q 3 --iter 7 "
        "--precision bypass -d cpu --skip-cache-clearing --latency-measure-mode profiler "
        "--metrics latency,gpu_peak_mem,best_config --keep-going --bypass-fail --isolate"
    )
    options = {"n_heads": (8,), "n_heads_kv": (2,), "d_head": (64,), "seq_len": (3,)}
    assert config.workload.options == options
    assert (config.rep, config.warm_cache, config.timer, notices) == (7, True, "profiler", [])
    assert config.metrics == ("latency", "peak_memory", "config")


def blackwell(arguments):
    config, _ = translated(f"--op blackwell_attentions {arguments}")
    cases = [problem.case for problem in build_problems(config.workload, on_cpu=False)]
    return [(c.batch, c.n_heads, c.seq_len, c.d_head, c.causal) for c in cases]


def test_blackwell_attentions_has_their_shapes_in_their_order():
    assert blackwell("--input-id 3") == [(4, 48, 2**n, 128, False) for n in range(10, 15)]
    assert [shape[2] for shape in blackwell("--seq-len 100 --num-inputs 3")] == [100, 200, 400]
    assert blackwell("--input-types FA3_PAPER_SHAPES --causal") == [
        (batch, 16, 16384 // batch, 128, True) for batch in (32, 16, 8, 4, 2, 1)
    ]
    assert blackwell("--input-types SWEEP_SHAPES --d-head 64") == [
        (2**b, heads, 512 << s, 64, False)
        for b in range(6)
        for heads in (1, 4, 8, 16)
        for s in range(6)
    ]


def test_a_window_that_tritonbench_would_let_past_causal_is_refused():
    assert blackwell("--seq-len 64 --causal --window-size 8,0")
    with pytest.raises(UsageError, match="leave --causal out"):
        blackwell("--seq-len 64 --causal --window-size 8,8")


def test_sleep_rests_before_each_backend_and_then_times_it_alone():
    config, _ = translated("--sleep 1.5 --warmup 2 --rep 10")
    events = []

    def take(name):
        events.append(name)
        return Reading(1, 1)

    series = {name: Series(functools.partial(take, name)) for name in "ab"}
    Sampler(policy_of(config), lambda: len(events), sleep=events.append).run(series, "a")
    assert events == [1.5, *"a" * 12, 1.5, *"b" * 12]
    assert [len(one.readings) for one in series.values()] == [10, 10]
    assert "--sleep 1.5" in shlex.join(config.rerun_flags())


def test_every_alias_leads_to_a_backend():
    assert set(OURS.values()) <= set(BACKENDS) and not set(OURS) & set(BACKENDS)


@pytest.mark.slow
def test_only_a_different_kernel_gets_a_notice(tmp_path):
    run = cli(f"{TINY} --only triton_tutorial_flash_v2,cudnn --baseline cudnn", tmp_path, save=True)
    assert [row["backend"] for row in run.rows] == ["sdpa_cudnn", "triton_flash"]
    assert run.stderr.count("a different kernel") == 1


@pytest.mark.slow
def test_prefixes_match_and_bring_the_baseline(tmp_path):
    flags = f"{TINY} {FAST} --only xform --only-match-mode prefix-with-baseline"
    backends = {row["backend"] for row in cli(flags, tmp_path, save=True).rows}
    assert backends == {"aten", "xformers", "xformers_splitk"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpu-lockdown", "--gpu-lockdown is not supported. Use nvidia-smi"),
        ("--bwd --side-a= --side-b=--causal", "`compare` on two saved runs"),
        ("--side-a '--only aten' --side-b '--only sdpa'", "Use --only A,B --baseline A"),
        ("--input-loader x.json", "Use --shapes"),
        ("--input-types SWEEP_SHAPES", "needs --op blackwell_attentions"),
        ("--op blackwell_attentions --input-types SWEEP_SHAPES --batch 3", "set the same thing"),
        ("--sleep 1 --baseline aten --max-slowdown 5", "cannot be combined"),
        ("--head-q 8 --n-heads 4", "set the same thing"),
        ("--exit-on-exception --keep-going", "cannot be combined"),
        ("--metrics ncu_rep", "unknown metric 'ncu_rep'"),
    ],
)
def test_what_we_lack_is_refused_by_name(arguments, message, capsys):
    assert main(shlex.split(arguments)) == 2
    assert message in capsys.readouterr().err


def test_a_run_config_becomes_commands(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "common_args: --rep\xa01\n"
        "one: {op: flash_attention, args: --only 'sdpa', envs: {A: 010}}\n"
        "two: {args: --bwd, disabled: true}\n"
    )
    (one,) = read_run_config(tmp_path / "c.yaml")
    expected = "--op flash_attention --benchmark-name=one --only sdpa --rep 1"
    assert (one.arguments, one.environ) == (expected.split(), {"A": "010"})


@pytest.mark.parametrize(
    "envs",
    ["A=1 B='x y=z'", "\n    A=1\n    B='x y=z'", "[A=1, \"B='x y=z'\"]", "{A: 1, B: x y=z}"],
)
def test_a_run_configs_variables_are_words_or_a_map(envs, tmp_path):
    (tmp_path / "c.yaml").write_text(f"one:\n  args: --bwd\n  envs: {envs}\n")
    (one,) = read_run_config(tmp_path / "c.yaml")
    assert one.environ == {"A": "1", "B": "x y=z"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a\n", "line 1, column 1: expected a map"),
        ("a: {args: --bwd, envs: A=1 B}\n", "expected NAME=value, not 'B'"),
        ("a: {args: --bwd, envs: =1}\n", "no variable's name"),
        ("a:\n  arg: --bwd\n", "Did you mean 'args'"),
        ("a: {args: --bwd, disabled: maybe}\n", "maybe"),
        ("a: {args: --bwd, disabled: yes}\n", "no enabled benchmark"),
        ("a: {args: --bwd}\nb: {args: --dump-ir}\n", "'b': tritonbench's --dump-ir"),
        ("common_args: --output x\na: {args: --bwd}\nb: {args: --causal}\n", "would overwrite x"),
    ],
)
def test_a_bad_run_config_runs_nothing(text, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITONBENCH_RUN_CONFIG", "c.yaml")
    (tmp_path / "c.yaml").write_text(text)
    assert main([]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["c.yaml"]
