from tritonbench_attn.bench.measured_peaks import measure_peaks
from tritonbench_attn.hardware.devices import open_device


def test_a_sweep_in_fp8_alone_still_has_a_peak_that_an_impossible_speed_exceeds():
    peaks = measure_peaks(open_device("cpu"), {"fp8"})
    assert "over twice the device's peak" in peaks.impossibility("fp8", flops=1e18, ms=1)
