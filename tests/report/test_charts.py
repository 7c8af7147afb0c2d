import re
import sys
from xml.etree import ElementTree

import pytest

from tests.results.records import CPU, GPU, HOSTILE, row, write
from tritonbench_attn.cli.main import main
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.report import history
from tritonbench_attn.report.chart import save_chart
from tritonbench_attn.report.panels import panels
from tritonbench_attn.results.runs import load_runs


def shaped(**fields):
    return row(case=Case.of(**{"batch": 1, "n_heads": 2, "seq_len": 64, "d_head": 8} | fields))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([{"seq_len": 64}, {"seq_len": 128}], [[64, 128]]),
        ([{"batch": 2, "seq_len": 64}, {"batch": 1, "seq_len": 128}], [[64, 128]]),
        ([{"batch": b, "seq_len": n} for b in (1, 2) for n in (8, 16)], [[8, 16], [8, 16]]),
        ([{"seq_len": 1, "seq_len_kv": 99, "kv_lens": [n]} for n in (8, 16)], [[8, 16]]),
        ([{"seq_len": n, "seq_len_kv": 99} for n in (8, 16)], [[8, 16]]),
        ([{}, {"seq_len": 128, "causal": True}], [[64], [128]]),
        ([{"batch": 2, "kv_lens": [n, 64]} for n in (1, 2)], [[64], [64]]),
    ],
)
def test_a_line_joins_only_cases_that_differ_in_length(shapes, expected):
    assert [panel.lengths for panel in panels([shaped(**each) for each in shapes])] == expected


def test_a_point_has_its_interval_and_roofline_and_a_wrong_answer_has_none():
    good = row(ms=2.0, flops=10**12, latency_ci_ms=[1.6, 2.5], roofline_ms=1.0)
    (panel,) = panels([good, row("wrong", verdict="fail")])
    (point,) = panel.points
    figures = [point[name] for name in ("low", "value", "high", "roofline")]
    assert figures == pytest.approx([400, 500, 625, 1000])


def test_rows_without_flops_are_drawn_by_latency():
    (panel,) = panels([row(ms=2.0, flops=None)])
    assert (panel.y_title.startswith("latency"), panel.points[0]["value"]) == (True, 2.0)


@pytest.mark.slow
def test_pictures_name_their_hardware(tmp_path):
    rows = [row(name, length=n, roofline_ms=0.5) for name in ("sdpa", HOSTILE) for n in (64, 128)]
    rows += [row(mode="bwd", roofline_ms=0.01), row("wrong", verdict="fail")]
    save_chart(rows, CPU, tmp_path / "chart.svg")
    picture = ElementTree.parse(tmp_path / "chart.svg").getroot()
    words = " ".join(picture.itertext())
    for expected in (
        "Test CPU",
        "CPU timings",
        "TFLOP/s",
        "sdpa",
        "roofline",
        "off the",
        "</script>",
    ):
        assert expected in words
    assert "wrong" not in words
    assert not [each for each in picture.iter() if each.tag.endswith(("script", "img"))]
    save_chart(rows, CPU, tmp_path / "chart.PNG")
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


def test_what_cannot_be_drawn(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="must end in"):
        save_chart([row()], GPU, tmp_path / "chart.pdf")
    with pytest.raises(UsageError, match="nothing to draw"):
        save_chart([row(verdict="fail")], GPU, tmp_path / "chart.png")
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    with pytest.raises(UsageError, match=r"pip install .*\[report\]"):
        save_chart([row()], GPU, tmp_path / "chart.png")
    assert not list(tmp_path.iterdir())


def test_history_marks_the_commit_that_regressed_and_ignores_a_new_case(tmp_path):
    nights = [[row()], [row(), row(ms=50.0, length=999)], [row(ms=2.0), row(ms=100.0, length=999)]]
    nights.append([row(status="crash"), row(status="crash", length=999)])
    for n, rows in enumerate(nights):
        commit = GPU | {"git_commit": f"commit{n}"}
        write(tmp_path / f"{9 - n}.jsonl", rows, commit, started=f"2026-01-0{n + 1}T00:00:00Z")
    (points,) = history.trends(history.steps(load_runs([tmp_path]), 5, None)).values()
    assert [point["revision"] for point in points] == [f"commit{n}" for n in range(4)]
    assert [point["index"] for point in points] == pytest.approx([1, 1, 2, 2])
    assert [point["regressions"] for point in points] == [0, 0, 2, 2]


@pytest.mark.slow
def test_the_page_stands_alone_and_holds_the_failures(tmp_path):
    rows = [row(), row(HOSTILE, status="error", reason=HOSTILE, repro="run it again")]
    save_chart(rows, CPU, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    markup = re.sub("<script.*?</script>", "", page, flags=re.DOTALL)
    assert not re.search(r'(src|href)="(?!#|data:)', markup)
    assert "<img src=x" not in page
    for expected in ("&lt;img src=x", "run it again", "These are CPU timings", "Test CPU"):
        assert expected in markup


def test_history_looks_past_a_run_of_another_sweep(tmp_path):
    for n, rows in enumerate([[row()], [row(ms=None, probe="p")], [row(ms=2.0)]]):
        write(tmp_path / f"{n}.jsonl", rows, GPU | {"git_commit": f"commit{n}"})
    steps = history.steps(load_runs([tmp_path]), 5, None)
    assert [len(history.regressions(step)) for step in steps] == [0, 0, 1]
    assert steps[2].against == "commit0"


def test_the_page_puts_each_time_under_its_own_threads_and_lists_a_probe_once(tmp_path):
    write(tmp_path / "1.jsonl", [row(ms=7.0, length=64)], CPU | {"cpu_threads": 1})
    trials = [row(ms=None, probe="window", op=op, mode=op) for op in ("a", "b")]
    write(tmp_path / "2.jsonl", [row(ms=3.0), *trials], CPU)
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    one, two = (tmp_path / "page.html").read_text().split("</main>")[0].split("<article>")[1:]
    assert "1 thread)" in one and "7.000" in one and "3.000" not in one
    assert "2 threads)" in two and "3.000" in two and two.count(">probe window<") == 1


def page_of(folder, *nights):
    for n, rows in enumerate(nights):
        write(folder / f"{n}.jsonl", rows, GPU | {"git_commit": f"commit{n}"})
    assert main(["report", str(folder), "-o", str(folder / "page.html")]) == 0
    return (folder / "page.html").read_text().split("<main>")[1].split("</main>")[0]


@pytest.mark.parametrize(
    ("after", "colour", "words"),
    [
        (row(), "pass", "No regression found"),
        (row(ms=2.0), "fail", "1 regression"),
        (row(ms=1.2, spread=0.5), "undecided", "Undecided: 1 row may be slower"),
        (row(accuracy=None), "undecided", "Undecided: accuracy is unchecked"),
    ],
)
def test_the_page_has_the_headline_of_compare(tmp_path, after, colour, words):
    page = page_of(tmp_path, [row()], [after])
    (found,) = re.findall(r'class="notice (\w+)"><a href="#history-1">(.*?)</a>', page)
    assert found[0] == colour and found[1].startswith(words)
    assert ('<details class="regression"' in page) == (colour != "pass")


def test_a_clean_run_of_another_sweep_does_not_hide_a_regression_from_the_page(tmp_path):
    gate = [row(ms=None, probe="p")]
    page = page_of(tmp_path, [row()], gate, [row(ms=2.0)], gate)
    assert re.findall(r'class="notice (\w+)"', page) == ["pass", "fail"]


def test_the_best_backend_on_the_page_passes(tmp_path):
    rough = [row("rough", 0.5, length=n, verdict="imprecise") for n in (64, 128)]
    best = page_of(tmp_path, [*rough, row("right")]).split('id="best-1"')[1].split("</section>")[0]
    assert ">rough<" not in best and ">right<" in best and "no timed backend passes" in best


@pytest.mark.slow
def test_a_bar_that_does_not_pass_is_faint_and_below_those_that_do(tmp_path):
    save_chart([row("rough", 0.5, verdict="imprecise"), row("right")], GPU, tmp_path / "chart.svg")
    picture = ElementTree.parse(tmp_path / "chart.svg").getroot()
    bars = [each for each in picture.iter() if each.get("aria-roledescription") == "bar"]
    assert [float(bar.get("opacity", 1)) < 1 for bar in bars] == [True, False]
    words = " ".join(picture.itertext())
    assert words.index("right") < words.index("rough") and "Faint marks" in words
