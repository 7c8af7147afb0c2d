"""Libraries such as vLLM look for their GPU through NVML, and not through torch."""

import pynvml
import pytest
import torch

from tests.helpers import VIRTUAL_ARCH

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not VIRTUAL_ARCH, reason="it is about the virtual GPU"),
]


def test_it_describes_the_gpus_that_torch_has():
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetCount() == torch.cuda.device_count() == 2
    gpu, own = pynvml.nvmlDeviceGetHandleByIndex(1), torch.cuda.get_device_properties(1)
    assert pynvml.nvmlDeviceGetName(gpu) == own.name
    assert pynvml.nvmlDeviceGetCudaComputeCapability(gpu) == (own.major, own.minor)
    assert pynvml.nvmlDeviceGetMemoryInfo(gpu).total == own.total_memory


def test_it_has_no_other_gpu_and_no_clock():
    pynvml.nvmlInit()
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetHandleByIndex(2)
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetClockInfo(pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.NVML_CLOCK_SM)
