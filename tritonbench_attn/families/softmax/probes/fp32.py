"""fp32 is judged as fp32: the 10-bit mantissa of tf32 is a thousand times too coarse."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape


def trials(scope: Scope) -> Iterator[Trial]:
    fp32 = ("fp32",)
    yield Trial(shape(128, 128, heads=(2, 2)), dtypes=fp32)
    yield Trial(shape(**MANY_FEATURES), lse=True, dtypes=fp32)
    yield Trial(shape(150, 40, dim=128, causal=True, bias="full"), dtypes=fp32)
