"""One adapter module for each library. Libraries are imported only when first needed."""

import importlib

# Backends are shown in the order in which they register.
_ADAPTERS = (
    "aten",
    "sdpa",
    "flex",
    "torch_varlen",
    "triton_kernels",
    "flash_v2",
    "flash_v3",
    "flash_v4",
    "xformers",
    "flashinfer",
    "flashinfer_blocks",
    "flashinfer_mla",
    "flash_mla",
    "vllm",
    "sglang",
    "linear",
)
for _adapter in _ADAPTERS:
    importlib.import_module(f"{__name__}.{_adapter}")
