import types

import pynvml
import pytest
import torch

from tests.results.records import row
from tritonbench_attn.bench.peaks import datasheet_peaks
from tritonbench_attn.bench.summaries import with_figures
from tritonbench_attn.errors import UsageError
from tritonbench_attn.hardware import nvml
from tritonbench_attn.hardware.devices import open_device

H100 = datasheet_peaks("NVIDIA H100 80GB HBM3")


def test_the_roofline_is_the_scarcer_of_compute_and_memory():
    assert H100.least_ms("bf16", 989 * 10**9, 1) == pytest.approx(1)
    assert H100.least_ms("bf16", 1, 6700 * 10**6) == pytest.approx(2)
    assert datasheet_peaks("NVIDIA A100-SXM4-40GB").least_ms("fp8", 1, 1) is None


def test_a_result_above_either_peak_is_flagged():
    assert H100.exceeded_by("bf16", 980 * 10**9, 3300 * 10**6, 1) is None
    assert "TFLOP/s is above" in H100.exceeded_by("bf16", 10**12, 1, 1)
    assert "GB/s is above" in H100.exceeded_by("bf16", 1, 4 * 10**9, 1)


@pytest.mark.parametrize(
    ("name", "bf16", "gbps"),
    [
        ("NVIDIA B300 SXM6 AC", 2250, 7700),
        ("NVIDIA GB200", 2500, 8000),
        ("NVIDIA GB300", 2500, 8000),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 503.8, 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 438.9, 1792),
    ],
)
def test_blackwell_is_known_by_the_name_that_its_driver_gives(name, bf16, gbps):
    peaks = datasheet_peaks(name)
    assert (peaks.tflops["bf16"], peaks.gbps) == (bf16, gbps)
    assert peaks.tflops["fp8"] == pytest.approx(2 * bf16, abs=0.2)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA H100 80GB HBM3 MIG 3g.40gb",
        "NVIDIA B300 SXM6 AC MIG 1g.34gb",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "NVIDIA L40",
        "NVIDIA H20",
    ],
)
def test_a_lookalike_gets_no_datasheet(name):
    assert datasheet_peaks(name) is None


@pytest.mark.parametrize(("name", "message"), [("tpu9", "unknown device"), ("meta", "finds no")])
def test_a_device_that_is_not_here_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        open_device(name)


def test_the_cpu_reports_its_operators_and_peak_memory():
    def call():
        first = torch.ones(1 << 20)
        return (first + first).sum()

    kernels, peak = open_device("cpu").observe(call)
    assert "aten::add" in kernels
    assert peak == pytest.approx(8 << 20, rel=0.01)


GPU = torch.device("cuda", 77)
CLOCKS = {
    "sm_mhz": 900,
    "max_sm_mhz": 1980,
    "memory_mhz": 7,
    "throttled_by": ["hardware thermal limit"],
}
EVENTS = "nvmlDeviceGetCurrentClocksEventReasons"
THROTTLES = "nvmlDeviceGetCurrentClocksThrottleReasons"


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def handles(monkeypatch):
    """By UUID. The names are checked against the real pynvml; only its answers are made up."""
    known = {"GPU-abc": "gpu"}

    def of_the_gpu(answer):
        return lambda handle, *kind: answer(*kind) if handle == "gpu" else unsupported()

    hot = pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetHandleByUUID": lambda uuid: known.get(uuid) or unsupported(),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": {"slice": "gpu"}.get,
        EVENTS: of_the_gpu(lambda: hot),
        THROTTLES: of_the_gpu(lambda: hot),
        "nvmlDeviceGetClockInfo": of_the_gpu(lambda k: 900 if k == pynvml.NVML_CLOCK_SM else 7),
        "nvmlDeviceGetMaxClockInfo": of_the_gpu(lambda kind: 1980),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    properties = types.SimpleNamespace(uuid="abc")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    for name, function in list(vars(nvml).items()):
        if hasattr(function, "cache_clear"):
            monkeypatch.setattr(nvml, name, function.__wrapped__)
    return known


def test_clocks_are_read_by_uuid(handles):
    assert nvml.read_clocks(GPU) == CLOCKS


def test_a_mig_slice_has_the_clocks_of_its_gpu(handles):
    handles.clear()
    handles["MIG-abc"] = "slice"
    assert nvml.read_clocks(GPU) == CLOCKS


def test_the_driver_is_known_even_if_the_gpu_is_not_found(handles):
    handles.clear()
    assert (nvml.driver_version(GPU), nvml.read_clocks(GPU)) == ("580.1", None)


@pytest.mark.parametrize(
    ("queries", "lost"),
    [
        (["nvmlDeviceGetMaxClockInfo"], ["max_sm_mhz"]),
        (["nvmlDeviceGetClockInfo"], ["sm_mhz", "memory_mhz"]),
        ([EVENTS, THROTTLES], ["throttled_by"]),
        ([EVENTS], []),
        ([THROTTLES], []),
    ],
)
@pytest.mark.parametrize("lacking", ["driver", "bindings"])
def test_a_missing_query_costs_only_its_own_reading(handles, monkeypatch, queries, lost, lacking):
    for query in queries:
        if lacking == "driver":
            monkeypatch.setattr(pynvml, query, unsupported)
        else:
            monkeypatch.delattr(pynvml, query)
    assert nvml.read_clocks(GPU) == CLOCKS | dict.fromkeys(lost)


@pytest.mark.parametrize(
    ("readings", "warning"),
    [
        ({"max_sm_mhz": None}, "the GPU was throttled to 900 MHz: hardware thermal limit"),
        ({"sm_mhz": None}, "the GPU was throttled: hardware thermal limit"),
        ({"throttled_by": ["power cap"]}, "the GPU was throttled to 900 MHz: power cap"),
        ({"throttled_by": ["power cap"], "max_sm_mhz": None}, None),
        ({"throttled_by": None}, None),
    ],
)
def test_throttling_is_reported_from_the_readings_that_there_are(readings, warning):
    (summary,) = with_figures([row(samples_ms=[1.0] * 9, clocks=CLOCKS | readings)], None, None)
    assert summary.warnings == (warning and [warning])
