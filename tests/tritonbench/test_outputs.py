"""tritonbench's formats from real runs, and each of its faults that we must not share.

Two more are tested elsewhere: an unknown backend in tests/cli, and a forced backward of the real
xformers_splitk in tests/operators/backends.
"""

import csv
import json
import shlex
import statistics

import pytest

from tests.helpers import FAST, ROOT, TEST_KERNELS, TINY, cli, run_test_kernels

pytestmark = pytest.mark.slow
KEY = "(Batch, Heads, SeqLen, SeqLen_KV, Dhead)"
WRONG_WHEN_LONG = """
import torch
def MyKernel(q, k, v):
    print("a log line")
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    return out if q.shape[2] < 64 else out * 2
"""


def table(text):
    return list(csv.DictReader(text.splitlines(), delimiter=";"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "k.py").write_text(WRONG_WHEN_LONG)
    run = cli(
        f"{TEST_KERNELS} --kernel k.py:MyKernel --only aten,sdpa,MyKernel,raises {FAST} -d cpu "
        "--batch 1 --n-heads 2 --d-head 16 --seq-len 32,64 --bwd --csv "
        "--metrics latency,speedup,accuracy --output t.csv --output-json t.json --output-dir d",
        folder,
        save=True,
    )
    return run, folder


def test_the_csv_has_their_columns_and_no_logs(mixed):
    run, folder = mixed
    header, *_ = lines = run.stdout.splitlines()
    assert header.startswith(f"{KEY};aten-latency;sdpa-latency;sdpa-speedup;sdpa-accuracy;")
    assert [line.split(";")[0] for line in lines[1:]] == [
        *("(1, 2, 32, 32, 16)", "(1, 2, 64, 64, 16)", "average")
    ]
    assert (
        (folder / "t.csv").read_text()
        == (folder / "d/flash_attention.csv").read_text()
        == run.stdout
    )
    assert "a log line" in run.stderr


def test_accuracy_works_in_a_backward_and_a_wrong_kernel_fails_the_run(mixed):
    run, _ = mixed
    short, long, _ = table(run.stdout)
    assert (short["_my_kernel-accuracy"], long["_my_kernel-accuracy"]) == ("1.0", "0.0")
    assert run.code == 1


def test_failures_are_empty_and_left_out_of_averages(mixed):
    short, long, average = table(mixed[0].stdout)
    assert long["_my_kernel-speedup"] == long["_my_kernel-latency"] == ""
    assert short["raises-latency"] == average["raises-latency"] == ""
    assert average["_my_kernel-latency"] == short["_my_kernel-latency"]
    mean = statistics.fmean(float(line["sdpa-latency"]) for line in (short, long))
    assert float(average["sdpa-latency"]) == pytest.approx(mean)


def test_the_json_has_their_keys_and_no_failures(mixed):
    run, folder = mixed
    found = json.loads((folder / "t.json").read_text())
    latency = run.row("sdpa", case_id="b1-h2-s32-d16-bf16")["latency_ms"]
    prefix = "tritonbench_flash_attention_bwd"
    assert found[f"{prefix}[x_(1, 2, 32, 32, 16)-sdpa]_latency"] == str(latency)
    assert found[f"{prefix}[sdpa]-speedup-avg"] > 0
    assert not [key for key in found if "raises" in key or "64, 16)-_my_kernel]_lat" in key]


def test_an_exception_fails_the_run_and_can_stop_it(tmp_path):
    run = run_test_kernels("--only raises,good --dtype bf16,fp16 --exit-on-exception", tmp_path)
    assert (run.code, [row["status"] for row in run.rows]) == (3, ["error"])


def test_causal_flops_are_exact_at_unequal_lengths_and_every_metric_has_a_value(tmp_path):
    metrics = (
        "latency,walltime,compile_time,flops,tflops,gbps,tbps,hw_roofline,speedup,cpu_peak_mem,"
        "accuracy,determinism,kineto_trace,best_config"
    )
    arguments = f"--only aten,sdpa --native-sdpa --causal --seq-len-kv 96 --csv --metrics {metrics}"
    line, _ = table(run_test_kernels(arguments, tmp_path).stdout)
    assert float(line["sdpa-flops"]) == 2 * 32 * 2 * sum(range(65, 97))
    assert all(line[f"sdpa-{metric}"] for metric in metrics.split(","))
    assert float(line["sdpa-tbps"]) == pytest.approx(float(line["sdpa-gbps"]) / 1000)


def test_numbers_are_never_filed_under_a_kernel_that_did_not_run(tmp_path):
    pytest.importorskip("triton")
    arguments = "--only sdpa,triton_tutorial_flash_v2 --d-head-v 32 --dtype bf16,fp16 --csv"
    arguments += " --metrics latency"
    run = run_test_kernels(arguments, tmp_path)
    lines = table(run.stdout)
    assert list(lines[0])[1:] == ["sdpa_native-latency", "triton_flash-latency"]
    assert len({line[KEY] for line in lines}) == 3  # their key leaves the dtype out
    assert "sdpa ran torch's math kernel" in run.stderr and "a different kernel" in run.stderr


def test_a_tolerance_can_only_tighten(tmp_path):
    loose = run_test_kernels("--only ignores_causal --causal --rtol 99 --atol 99", tmp_path)
    tight = run_test_kernels("--only good --rtol 0 --atol 1e-9", tmp_path)
    assert (loose.code, tight.code) == (1, 1)


def test_a_run_config_runs_each_benchmark_in_its_environment(tmp_path):
    kernels = shlex.quote(str(ROOT / "tests/bench/kernels.py"))
    (tmp_path / "c.yaml").write_text(
        f"common_args: --plugin {kernels} {TINY} {FAST}\n"
        "first:\n  args: --only records_calls --output-json 1.json\n  envs: CALL_LOG=calls\n"
        "second:\n  op: flash_attention\n  args: --only ignores_causal --causal\n"
    )
    assert cli("", tmp_path, env={"TRITONBENCH_RUN_CONFIG": "c.yaml"}).code == 1
    assert "tritonbench_first[records_calls]-latency-avg" in (tmp_path / "1.json").read_text()


@pytest.mark.integration
def test_a_blackwell_command_has_their_key(tmp_path):
    run = cli(
        "--op blackwell_attentions --seq-len 32 --n-heads 2 --n-heads-kv 1 --d-head 16 --causal "
        f"--sm-scale 0.5 {FAST} --sleep 0.01 --metrics tflops,accuracy --csv --force "
        "--only sdpa,tlx_blackwell_ws_pipelined_persistent_fwd",
        tmp_path,
    )
    row, _ = table(run.stdout)
    key = row["(Batch, Heads, Heads_KV, SeqLen, SeqLen_KV, Dhead)"]
    assert (run.code, key) == (0, "(1, 2, 1, 32, 32, 16) Causal fwd")
    assert float(row["sdpa-tflops"]) > 0 and row["triton_flash_tma-accuracy"] == "1.0"
