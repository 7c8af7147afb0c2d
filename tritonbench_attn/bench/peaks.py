"""The most that the hardware can do: from its datasheet, or else measured."""

import re
from dataclasses import dataclass

from tritonbench_attn.results.records import StoredPeaks

# A pattern for the whole model name; dense TFLOP/s in bf16 or fp16, in fp8, and in fp32 without
# tensor cores; GB/s. Variants that are not listed, MIG slices among them, are measured.
_DATASHEETS = [
    (r"H100 80GB HBM3", 989, 1979, 67, 3350),
    (r"H100 PCIe", 756, 1513, 51, 2000),
    (r"H100 NVL", 835, 1671, 60, 3900),
    (r"H200", 989, 1979, 67, 4800),
    (r"H200 NVL", 835, 1671, 60, 4800),
    (r"B200", 2250, 4500, 75, 8000),
    (r"B300( SXM6( AC)?)?", 2250, 4500, 75, 7700),
    (r"GB[23]00", 2500, 5000, 80, 8000),
    # The Server Edition is measured: NVIDIA does not say whether its figures assume sparsity.
    (r"RTX PRO 6000 Blackwell Workstation Edition", 503.8, 1007.6, 126, 1792),
    (r"RTX PRO 6000 Blackwell Max-Q Workstation Edition", 438.9, 877.9, 109.7, 1792),
    (r"A100-SXM4-80GB", 312, None, 19.5, 2039),
    (r"A100 80GB PCIe", 312, None, 19.5, 1935),
    (r"A100-(SXM4|PCIE)-40GB", 312, None, 19.5, 1555),
    (r"L40S", 362, 733, 91.6, 864),
    (r"L4", 121, 242, 30.3, 300),
    (r"Instinct MI300X", 1307, 2615, 163.4, 5300),
]


@dataclass(frozen=True)
class Peaks:
    source: str  # "datasheet" or "measured"
    tflops: dict[str, float]  # by dtype
    gbps: float

    def stored(self) -> StoredPeaks:
        return {"source": self.source, "tflops": self.tflops, "gbps": self.gbps}

    def least_ms(self, dtype: str, flops: float, n_bytes: float) -> float | None:
        """Returns the roofline: the time that the scarcer of compute and memory allows."""
        if dtype not in self.tflops:
            return None
        return max(flops / self.tflops[dtype] / 1e9, n_bytes / self.gbps / 1e6)

    def impossibility(self, dtype: str, flops: float, ms: float) -> str | None:
        """Says why no kernel can have done this work in this time, or returns None."""
        # Tensor cores can do fp32's work, and do fp8's at twice the rate of 16 bits.
        sixteen_bit = max((peak for name, peak in self.tflops.items() if name != "fp8"), default=0)
        peak = self.tflops.get("fp8", 2 * sixteen_bit) if dtype == "fp8" else sixteen_bit
        if not peak or (rate := flops / ms / 1e9) <= 2 * peak:
            return None
        return (
            f"{rate:.3g} TFLOP/s is over twice the device's peak ({peak:.3g}, {self.source}), "
            "so its work was not done inside the timer"
        )

    def exceeded_by(self, dtype: str, flops: float, n_bytes: float, ms: float) -> str | None:
        """Returns a warning if this speed is above the hardware's peak."""
        # A quick measurement underestimates the peak, and a cache can beat memory.
        margin = 1 if self.source == "datasheet" else 4
        # Exact fp32 can be built from several tensor-core products, and so beat the fp32 units.
        may_use_tensor_cores = dtype == "fp32" and self.source == "datasheet"
        compute = self.tflops.get("bf16" if may_use_tensor_cores else dtype)
        rates = [(flops / ms / 1e9, compute, "TFLOP/s"), (n_bytes / ms / 1e6, self.gbps, "GB/s")]
        for rate, peak, unit in rates:
            if peak and rate > margin * peak:
                return f"{rate:.3g} {unit} is above the hardware's peak ({peak:.3g}, {self.source})"
        return None


def datasheet_peaks(device_name: str) -> Peaks | None:
    for pattern, half, fp8, fp32, gbps in _DATASHEETS:
        if re.fullmatch(rf"(NVIDIA |AMD )?{pattern}", device_name):
            tflops = {"bf16": half, "fp16": half, "fp32": fp32, "fp8": fp8}
            return Peaks("datasheet", {name: peak for name, peak in tflops.items() if peak}, gbps)
    return None
