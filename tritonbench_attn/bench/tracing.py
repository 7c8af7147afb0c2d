"""Marks a call for a profiler: a Chrome trace for --profile, or NVTX ranges for ncu."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import torch

from tritonbench_attn.results.row import Row


def new_trace_file(row: Row, folder: Path) -> Path:
    """Makes an empty file. A name that another repeat, operator or run has taken gets a number."""
    name = f"{row.case_id}-{row.backend.replace('/', '_')}-{row.mode}"
    path, numbers = folder / f"{name}.json", itertools.count(2)
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            path = folder / f"{name}-{next(numbers)}.json"


@contextlib.contextmanager
def chrome_trace(row: Row, device: torch.device, path: Path) -> Iterator[None]:
    use_device = None if device.type == "cpu" else device.type
    with (
        torch.autograd.profiler.profile(use_kineto=True, use_device=use_device) as profile,
        torch.autograd.profiler.record_function(f"{row.backend} {row.mode}"),
    ):
        yield
    profile.export_chrome_trace(str(path))


@contextlib.contextmanager
def nvtx_range(row: Row) -> Iterator[None]:
    """Opens start-end ranges, as a backward runs on another thread, outside any pushed range."""
    ranges = [torch.cuda.nvtx.range_start(name) for name in (row.backend, row.case_id)]
    try:
        yield
    finally:
        for handle in reversed(ranges):
            torch.cuda.nvtx.range_end(handle)
