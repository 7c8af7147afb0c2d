import re

import pytest

from tests.gate.faulty import FAULTS
from tests.gate.running import first, gate
from tritonbench_attn.gate.catalog import probes_of

_SLOW = ("long", "accumulation", "race", "checkpoint", "device", "combinations")


def _marked(fault):
    is_slow = fault.probe in _SLOW or fault.name.startswith("triton")
    return pytest.param(fault, id=fault.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [_marked(fault) for fault in FAULTS])
def test_the_probe_that_is_meant_for_a_fault_catches_it(fault):
    row = first(gate(fault.make(), fault.probe, dtypes=fault.dtypes).rows(), fault.verdict)
    assert row is not None, "it slipped through"
    assert re.search(fault.says, row.accuracy["summary"])


def test_each_kind_of_fault_is_planted_twice():
    # These have their faults in other test files, or need a GPU.
    elsewhere = {
        "packed",
        "masks",
        "blocks",
        "lse",
        "dropout",
        "fp8",
        "offsets",
        "compile",
        "stream",
        "serving",
        "invariance",
        "cases",
    }
    for probe in probes_of("softmax").keys() - elsewhere:
        assert sum(fault.probe == probe for fault in FAULTS) >= 2, probe
