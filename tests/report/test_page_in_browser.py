"""The HTML report, as a reader meets it."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select

from tests.gate import edited
from tests.helpers import cli
from tests.report import browser as chromium
from tests.report.browser import emulate, expect, find, texts, until
from tests.report.nights import a_little_each_night, on_long_sequences, write_nights
from tests.results.records import GPU, HOSTILE, row, write
from tritonbench_attn.cli.main import main

pytestmark = pytest.mark.exhaustive
POINTS = "#fastest figure:not([hidden]) .mark-symbol.role-mark path"
BARS = "#fastest figure:not([hidden]) .mark-rect.role-mark path"
BEST = ".rankings tbody tr"


@pytest.fixture(scope="module")
def browser():
    with chromium.start() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of a file or a folder, and afterwards requires a clean console."""

    def open_page(results, **screen):
        assert main(["report", str(results), "-o", str(tmp_path / "page.html")]) == 0
        emulate(browser, **screen)
        browser.get((tmp_path / "page.html").as_uri())
        return browser

    yield open_page
    assert browser.get_log("browser") == []


@pytest.fixture
def nights(tmp_path):
    return write_nights(tmp_path / "runs", on_long_sequences)


@pytest.fixture(scope="module")
def failed_gate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    edited.write(folder, "wide", "raise")
    cli("check --kernel k.py:attention --device cpu --probe head_dims --save r.jsonl", folder)
    return folder / "r.jsonl"


def untick(page, backend):
    find(page, f".chip:has([value={backend}])").click()


def test_a_slowdown_has_its_commit_its_size_and_its_shapes(show, nights):
    page = show(nights)
    assert texts(page, "h1") == ["FAIL: 2 regressions, against the baseline 1111abcd"]
    assert [title.split()[0] for title in texts(page, "h2")] == ["Is", "Since", "Which", "About"]
    (onset,) = texts(page, ".onset")
    for expected in ('5555abcd "Change 4"', "+30.0% (+29.", "s4096", "s8192", "bisect --good"):
        assert expected in onset
    assert "s1024" not in onset
    expect(page, "#history path[aria-label=regression]", 1)


@pytest.mark.parametrize("kind", [{"slowdown": a_little_each_night}, {"spread": 0.5}])
def test_it_is_not_green_while_compare_is_red(show, command, tmp_path, kind):
    folder = write_nights(tmp_path / "runs", **kind)
    compared = command("compare", folder / "0.jsonl", folder / "7.jsonl")
    page = show(folder)
    assert compared.code and texts(page, "h1")[0].startswith(compared.out.splitlines()[0])
    assert not texts(page, ".pass")


def test_the_address_holds_the_filters_and_back_undoes_them(show, nights):
    page = show(nights)
    whole = texts(page, BEST)
    Select(find(page, "[name=mode]")).select_by_value("fwd")
    untick(page, "mine")
    without_mine = texts(page, BEST)
    find(page, "[name=shape]").send_keys("S1024 d64")
    find(page, "nav a:last-child").click()
    narrow, address = texts(page, BEST), page.current_url
    assert len(narrow) == 1 and len({str(whole), str(without_mine), str(narrow)}) == 3

    page.back()
    page.back()
    until(page, "document.querySelector('[name=shape]').value === ''")
    assert texts(page, BEST) == without_mine
    page.back()
    until(page, "document.querySelector('[value=mine]').checked")
    assert texts(page, BEST) == whole

    page.get("about:blank")
    page.get(address)
    assert texts(page, BEST) == narrow and not find(page, "[value=mine]").is_selected()
    assert find(page, "[name=shape]").get_property("value") == "S1024 d64"
    expect(page, BARS, 2)


def test_a_failing_gate_shows_each_cause_and_no_filter_hides_it(show, failed_gate):
    page = show(failed_gate)
    assert texts(page, "h1")[0].startswith("FAIL: attention did not pass")
    causes = texts(page, ".cause")
    assert len(causes) == 2 and all(
        "smallest" in each and "k.py:attention" in each for each in causes
    )
    assert texts(page, ".cause .cells .beyond") and "seq 0 head 0" in "".join(causes)
    find(page, ".cause .copy").click()
    assert page.execute_script("return String(getSelection())").startswith("tritonbench-attn check")
    page.get(f"{page.current_url}#without=attention&shape=nothing")
    page.refresh()
    assert len(texts(page, ".cause")) == 2


def test_filters_leave_the_failures_of_a_run_in_sight(show, tmp_path):
    page = show(write(tmp_path / "r.jsonl", [row(), row("wrong", verdict="fail", repro="again")]))
    untick(page, "wrong")
    find(page, "[name=shape]").send_keys("nothing")
    assert "again" in texts(page, ".cause")[0]


def test_the_best_of_the_rest_is_shown_and_an_empty_view_can_be_reset(show, nights):
    page = show(nights)
    assert "mine\t1.50x over sdpa" in texts(page, BEST)[0]
    untick(page, "sdpa")
    assert "mine\t4.00x over aten" in texts(page, BEST)[0]
    untick(page, "mine")
    assert "aten\tno other is timed and passes\t4.000" in texts(page, BEST)[0]
    expect(page, POINTS, 4)
    find(page, "[name=shape]").send_keys("s51")
    assert not texts(page, BEST) and "No result matches" in texts(page, "#nothing")[0]
    find(page, "#nothing button").click()
    assert len(texts(page, BEST)) == 4 and not texts(page, "#nothing")
    expect(page, POINTS, 12)


def test_one_shape_gets_bars_with_the_fastest_that_passes_on_top(show, tmp_path):
    rows = [row("slow", 2.0), row("rough", 0.5, verdict="imprecise"), row("fast", 1.0)]
    page = show(write(tmp_path / "r.jsonl", rows))
    expect(page, BARS, 3)
    labels = texts(page, "#fastest .role-axis-label text")
    assert [label for label in labels if label.isalpha()] == ["fast", "slow", "rough"]
    assert texts(page, "#fastest .role-axis-title") == ["TFLOP/s"]


def test_the_keyboard_reaches_every_control_and_every_figure(show, nights):
    page = show(nights)
    expect(page, POINTS, 12)
    controls = "a, button, input, select, summary, .scroll, .plot"
    page.execute_script("addEventListener('focusin', e => e.target.dataset.reached = 1)")
    ActionChains(page).send_keys(Keys.TAB * len(texts(page, controls))).perform()
    assert texts(page, f":is({controls}):not([data-reached])") == []
    assert page.execute_script("return document.querySelectorAll('[title]').length") == 0

    find(page, "[value=mine]").send_keys(Keys.SPACE)
    expect(page, POINTS, 8)
    read = set()
    for _ in range(8):
        find(page, "#fastest .plot").send_keys(Keys.ARROW_RIGHT)
        read |= set(texts(page, "#fastest output"))
    assert len(read) == 8 and any("latency: 1.500 ms" in each for each in read)


def test_a_phone_needs_no_sideways_scrolling_and_a_tap_reads_a_point(show, nights, failed_gate):
    page = show(failed_gate, width=360)
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360
    page = show(nights, width=360, height=6000)
    expect(page, POINTS, 12)
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360
    ActionChains(page).click(find(page, f"{POINTS}[aria-label*=aten]")).perform()
    until(page, "document.querySelector('#fastest output').value.includes('latency: 4.000 ms')")


def test_a_rows_figures_are_the_terminals(show, command, tmp_path):
    fields = {"baseline": "aten", "spread": 0.05}
    rows = [
        row("aten", 3.14159, speedup=1.0, **fields),
        row("mine", 0.012345, speedup=254.5, **fields),
    ]
    path = write(tmp_path / "r.jsonl", rows)
    printed = [line.split() for line in command("report", path).out.splitlines()]
    page = show(path)
    shown = [line.split() for line in texts(page, ".case tr")]
    assert len(shown) == 3 and all(line in printed for line in shown[1:])
    assert texts(page, BEST)[0].split()[-4:-1] == shown[2][1:4]


def test_it_draws_offline_and_text_stays_text(show, tmp_path):
    folder = write_nights(tmp_path / "runs", on_long_sequences, subject=HOSTILE)
    rows = [row(HOSTILE, length=n, op=HOSTILE, roofline_ms=0.5) for n in (64, 128)]
    rows += [row(HOSTILE, status="error", reason=HOSTILE, repro=HOSTILE)]
    write(folder / "9.jsonl", rows, GPU | {"platform": HOSTILE}, command=[HOSTILE])
    page = show(folder, height=6000)
    expect(page, "#fastest .mark-line path[stroke-dasharray]", 1)  # the roofline
    ActionChains(page).move_to_element(find(page, f"{POINTS}[aria-label*=calc]")).perform()
    expect(page, "#vg-tooltip-element.visible", 1)
    for place in ("#vg-tooltip-element", ".onset h3", ".cause pre"):
        assert "</script><img src=x" in find(page, place).text
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.execute_script("return document.images.length") == 0


def test_dark_mode_recolours_the_page_and_the_charts(show, nights):
    page = show(nights)
    emulate(page, scheme="dark")
    until(page, "getComputedStyle(document.body).backgroundColor === 'rgb(15, 19, 24)'")
    until(
        page, "document.querySelector('.role-axis-label text')?.getAttribute('fill') === '#9aa5b1'"
    )
