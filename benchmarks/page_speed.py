"""How long the page of 60 runs of 1,000 rows takes to write, to open and to filter.

Needs chromium and chromedriver on the PATH. The rows are made up, so this times only the page.
"""

import importlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tritonbench_attn import Case
from tritonbench_attn.cli.main import main as command
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import ResultsWriter

RUNS, BACKENDS, SLOWED_FROM = 60, 10, 40
TARGET_SECONDS = 3.0
CASES = [
    Case.of(batch=4, n_heads=16, seq_len=length, d_head=dim, causal=causal)
    for dim, causal, length in itertools.product(
        (32, 64, 96, 128, 256), (False, True), (512, 1024, 2048, 4096, 8192)
    )
]


def write_run(path: Path, number: int) -> None:
    noise = random.Random(number)
    with ResultsWriter(path) as writer:
        commit = f"{noise.getrandbits(160):040x}"
        writer.start_run({"environment": {"device_name": "made up", "git_commit": commit}})
        for case, mode, backend in itertools.product(CASES, ("fwd", "bwd"), range(BACKENDS)):
            is_slowed = number >= SLOWED_FROM and backend == 0 and case.seq_len > 2048
            ms = case.seq_len / 1000 * (1 + backend / 4) * (1.3 if is_slowed else 1)
            samples = [ms * noise.lognormvariate(0, 0.01) for _ in range(30)]
            row = Row(
                op="flash_attention",
                case_id=case.id,
                backend=f"kernel{backend}",
                mode=mode,
                case=case,
                flops=case.size,
                latency_ms=statistics.median(samples),
                samples_ms=samples,
                accuracy={"verdict": "pass"},
            )
            writer.add(row)
        writer.end_run()


def seconds_to_open(chromium: Any, browser: Any, page: Path) -> tuple[float, float]:
    """Returns the times until the first chart is drawn, and then until a filter has applied."""
    browser.get("about:blank")
    started = time.perf_counter()
    browser.get(page.as_uri())
    browser.execute_script("document.querySelector('.plot').scrollIntoView()")
    chromium.until(browser, "document.querySelector('.plot svg')")
    opened = time.perf_counter()
    chromium.find(browser, ".chip").click()
    return opened - started, time.perf_counter() - opened


def main() -> int:
    sys.path.append(str(Path(__file__).parent.parent))
    chromium = importlib.import_module("tests.report.browser")
    with tempfile.TemporaryDirectory() as name, chromium.start() as browser:
        folder = Path(name)
        for number in range(RUNS):
            write_run(folder / f"{number:02}.jsonl", number)
        page, started = folder / "page.html", time.perf_counter()
        command(["report", name, "-o", str(page)])
        written = time.perf_counter() - started
        chromium.emulate(browser, height=900)
        tries = [seconds_to_open(chromium, browser, page) for _ in range(5)]
        opening, filtering = map(max, zip(*tries, strict=True))
        print(f"written in {written:.1f} s; {page.stat().st_size / 1e6:.1f} MB")
    print(f"at worst of 5, it opens in {opening:.2f} s (target {TARGET_SECONDS:g} s)")
    print(f"and a filter applies in {filtering:.2f} s")
    return int(opening > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
