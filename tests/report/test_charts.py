import re
import sys
from xml.etree import ElementTree

import pytest

from tests.results.records import CPU, GPU, HOSTILE, row, write
from tritonbench_attn.cli.main import main
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.report.chart import render_picture
from tritonbench_attn.report.panels import panels


def save_chart(rows, environment, path):
    results = write(path.with_suffix(".jsonl"), rows, environment)
    assert main(["report", str(results), "-o", str(path)]) == 0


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
    assert words.count("wrong") == words.count("FAIL: failed accuracy: wrong") == 1
    assert not [each for each in picture.iter() if each.tag.endswith(("script", "img"))]
    save_chart(rows, CPU, tmp_path / "chart.PNG")
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


def test_what_cannot_be_drawn(monkeypatch):
    with pytest.raises(UsageError, match="nothing to draw"):
        render_picture([([row(verdict="fail")], GPU)], "png")
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    with pytest.raises(UsageError, match=r"pip install .*\[report\]"):
        render_picture([([row()], GPU)], "png")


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


def test_the_page_puts_each_time_under_its_own_threads(tmp_path):
    write(tmp_path / "1.jsonl", [row(ms=7.0, length=64)], CPU | {"cpu_threads": 1})
    write(tmp_path / "2.jsonl", [row(ms=3.0)], CPU)
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text().split('id="about"')[0]
    two, one = page.split('<div class="device">')[1:]
    assert "1 thread)" in one and "7.000" in one and "3.000" not in one
    assert "2 threads)" in two and "3.000" in two


def test_the_best_backend_on_the_page_passes(tmp_path):
    rough = [row("rough", 0.5, length=n, verdict="imprecise") for n in (64, 128)]
    save_chart([*rough, row("right")], GPU, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r'<tr data-ranked="(\w+)"', page) == ["right"]
    assert page.count('<tr class="unranked">') == 1


@pytest.mark.slow
def test_a_bar_that_does_not_pass_is_faint_and_below_those_that_do(tmp_path):
    save_chart([row("rough", 0.5, verdict="imprecise"), row("right")], GPU, tmp_path / "chart.svg")
    picture = ElementTree.parse(tmp_path / "chart.svg").getroot()
    bars = [each for each in picture.iter() if each.get("aria-roledescription") == "bar"]
    assert [float(bar.get("opacity", 1)) < 1 for bar in bars] == [True, False]
    words = " ".join(picture.itertext())
    assert words.index("right") < words.index("rough") and "Faint marks" in words
