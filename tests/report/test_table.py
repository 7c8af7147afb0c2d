import pytest

from tests.results.records import CPU, GPU, HOSTILE, row
from tritonbench_attn.errors import UsageError
from tritonbench_attn.report.metrics import METRICS
from tritonbench_attn.report.terminal import render_table


def line_of(backend, text):
    (line,) = [line for line in text.splitlines() if line.startswith(f"{backend} ")]
    return line


def test_a_case_shows_time_throughput_speedup_accuracy_and_its_winner():
    shared = {"baseline": "aten", "flops": 10**12}
    rows = [
        row("aten", 10.0, speedup=1.0, **shared),
        row(
            "sdpa",
            2.0,
            speedup=5.0,
            latency_ci_ms=[1.98, 2.04],
            details={"kernel": "flash"},
            **shared,
        ),
        row("wrong", 0.123, verdict="fail", speedup=81.0, repro="run it again", **shared),
    ]
    text = render_table(rows, GPU)
    assert (
        " ".join(line_of("sdpa", text).split())
        == "sdpa 2.000 2.0% 500 5.00x pass fastest, ran flash"
    )
    assert line_of("wrong", text).split() == ["wrong", "-", "-", "-", "-", "fail"]
    assert "vs aten" in text
    assert "rerun:      run it again" in text
    assert "CPU" not in text


def test_a_dozen_backends_fit_100_columns():
    names = ["triton_tutorial_flash_v2", *(f"backend_{n}" for n in range(11))]
    marks = {"noisy": True, "forced": True, "details": {"kernel": "efficient"}, "baseline": "aten"}
    rows = [
        row(name, 1.0 + n, length=length, speedup=2.0, kernels=["a_kernel"] * 40, **marks)
        for length in (128, 65536)
        for n, name in enumerate(names)
    ]
    rows.append(row("flash_v2", status="skipped", reason="not installed " * 20))
    for metrics in ((), ("latency", "kernels", "config")):
        assert max(map(len, render_table(rows, GPU, metrics=metrics).splitlines())) <= 100


def test_cpu_timings_say_so_and_interpreted_rows_have_none():
    text = render_table([row(), row("triton_flash", None, interpreted=True)], CPU)
    assert text.startswith("These are CPU timings")
    assert line_of("triton_flash", text).split()[1:] == ["-", "-", "-", "pass", "interpreted"]


def test_the_top_two_within_noise():
    text = render_table([row("a", 1.0, spread=0.1), row("b", 1.01, spread=0.1), row("c", 5.0)], GPU)
    assert ["tie" in line_of(name, text) for name in "abc"] == [True, True, False]
    assert "within noise" in text


def test_decoding_leads_with_bandwidth():
    text = render_table([row(headline="gbps", bytes=2 * 10**9)], GPU)
    assert ("GB/s" in text, "TFLOP/s" in text, "2000" in text) == (True, False, True)


def test_skips_are_gathered_by_reason():
    rows = [row("a", length=1), row("a", status="skipped", reason="too long", length=2)]
    rows += [row(b, status="skipped", reason="no GPU", length=n) for b in "bc" for n in (1, 2)]
    assert render_table(rows, GPU).endswith("Skipped\n  a (1 of 2 rows): too long\n  b, c: no GPU")


def test_warnings_and_partial_checks_are_listed():
    accuracy = {"verdict": "imprecise", "summary": "out: 1.5x budget", "checked": "4 of 32 heads"}
    rows = [row(accuracy=accuracy, warnings=["above the peak"]), row("big", status="oom")]
    text = render_table(rows, GPU)
    for expected in ("out: 1.5x budget", "checked on 4 of 32 heads", "above the peak", "big: oom"):
        assert expected in text


def test_checks_are_counted_and_failures_explained():
    wrong = {
        "verdict": "fail",
        "summary": "dq is off",
        "explanation": "  map: |##..|\n       |#...|",
    }
    rows = [row(ms=None, probe=name) for name in "ab"] + [row(ms=None, probe="c", accuracy=wrong)]
    text = render_table(rows, CPU)
    assert line_of("sdpa", text).split() == ["sdpa", "fwd", "2", "1"]
    assert "    map: |##..|\n         |#...|" in text
    assert "CPU timings" not in text


def test_metrics_pick_the_columns_but_cannot_hide_a_failure():
    rows = [row(peak_memory_bytes=3 * 2**20), row("wrong", verdict="fail")]
    text = render_table(rows, GPU, metrics=["peak_memory"])
    assert line_of("sdpa", text).split()[:3] == ["sdpa", "3.00", "pass"]
    assert "fail" in line_of("wrong", text)
    assert "latency" in render_table(rows, GPU, metrics=list(METRICS))
    with pytest.raises(UsageError, match="Did you mean 'latency'"):
        render_table(rows, GPU, metrics=["latencey"])


def test_text_cannot_drive_the_terminal():
    text = render_table([row(HOSTILE, status="error", reason=HOSTILE, repro=HOSTILE)], GPU)
    assert "\x1b" not in text
    assert "\\x1b[2J" in text


def test_many_failures_of_one_backend_do_not_bury_another_s():
    rows = [row("a", verdict="fail", length=n, repro="again") for n in range(1, 11)]
    text = render_table([*rows, row("b", status="crash", reason="SIGSEGV")], GPU)
    assert (
        text.count("again") == 1 and "a: 10 rows with a wrong answer" in text and "SIGSEGV" in text
    )


def test_fastest_goes_to_the_fastest_row_that_passes():
    rows = [row("rough", 1.0, verdict="imprecise"), row("right", 2.0), row("slow", 3.0)]
    text = render_table(rows, GPU)
    assert ["fastest" in line_of(each.backend, text) for each in rows] == [False, True, False]
    assert "Only rows that pass are ranked" in text
    assert "ranked" not in render_table([*rows[1:], row("rough", 9.0, verdict="imprecise")], GPU)


@pytest.mark.parametrize("fields", [{"verdict": "imprecise"}, {"accuracy": None}])
def test_no_row_is_fastest_where_none_passes(fields):
    text = render_table([row("a", 1.0, **fields), row("b", 2.0, **fields)], GPU)
    assert "fastest" not in text
    assert "Only rows that pass are ranked" in text


def test_a_kernel_is_shown_against_sdpa_as_well_as_the_baseline():
    times = {"aten": 8.0, "sdpa": 1.0, "mine": 2.0}
    rows = [row(name, ms, baseline="aten", speedup=8 / ms) for name, ms in times.items()]
    text = render_table([*rows, row("wrong", 0.1, verdict="fail")], GPU)
    assert "vs aten  vs sdpa" in text
    assert line_of("mine", text).split()[-3:] == ["4.00x", "0.500x", "pass"]
    assert "x" not in line_of("wrong", text)
    rows = [row(name, ms, baseline="sdpa", speedup=1 / ms) for name, ms in times.items()]
    assert render_table(rows, GPU).count("vs sdpa") == 1
