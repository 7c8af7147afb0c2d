"""The built-in operators and backends. Importing a module registers what it holds."""

# isort: off
from . import flash_attention, flex_attention, decoding_attention, varlen_attention, fp8_attention
from . import blackwell_attentions, linear_attention, backends

__all__ = [
    "backends",
    "blackwell_attentions",
    "decoding_attention",
    "flash_attention",
    "flex_attention",
    "fp8_attention",
    "linear_attention",
    "varlen_attention",
]
