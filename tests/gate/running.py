"""Runs the gate in this process."""

import torch

from tritonbench_attn.backends.backend import BACKENDS, BaseBackend
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.signatures import backend_for_signature
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.workloads.workload import Workload

CPU = torch.device("cpu")


def gate(kernel, *probes, device=CPU, shrink=False, dtypes=(), modes=(), named=False, **options):
    """`kernel` is a function, a backend or a backend's name. With no probes, all of the level's."""
    if isinstance(kernel, str):
        kernel = BACKENDS[kernel]
    elif not isinstance(kernel, BaseBackend):
        kernel = backend_for_signature(kernel, "kernel")
    workload, only = Workload(dtypes=dtypes, modes=modes), (kernel.name,) if named else ()
    config = CheckConfig(probes=probes, shrink=shrink, workload=workload, only=only, **options)
    return drive(kernel, device, config)


def shrunk(kernel, *probes):
    """The example of each cause, with its smallest case."""
    driver = gate(kernel, *probes, shrink=True)
    assert first(list(driver.rows()))
    return [cause.shrunk for cause in driver.diagnose().causes]


def first(rows, verdict="fail"):
    return next((row for row in rows if row.verdict == verdict), None)


def problems_with(rows, allowed=("pass",)):
    """Empty if all is well; else something to read in the assertion's message."""
    rows = list(rows)
    assert any(row.verdict for row in rows), "nothing was checked"
    return [
        (row.probe, row.trial, row.case_id, row.reason or row.accuracy["summary"])
        for row in rows
        if row.status != "skipped" and row.verdict not in allowed
    ]
