"""The ways in which softmax cases differ. `gate/axis.py` says what the gate does with each."""

from tritonbench_attn.families.common.axes import Dtype, Gradients
from tritonbench_attn.families.common.head_axes import NARROWER, OTHER, WIDER, HeadDims, Heads
from tritonbench_attn.families.softmax.axes.features import feature_axes
from tritonbench_attn.families.softmax.axes.handling import Handling, LogSumExp, Strides
from tritonbench_attn.families.softmax.axes.shapes import Batch, Layout, Lengths, Raggedness
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.gate.axis import Axes

# The class of each level of the head dims.
_DIMS = {
    "64": "64",
    **dict.fromkeys(("32", "16"), "small"),
    "128": "128",
    **dict.fromkeys(("96", "40", "48", "72", "80", "112", "160", "192", OTHER), "no power of 2"),
    **dict.fromkeys(("256", "512"), "large"),
    **dict.fromkeys(("192/128", NARROWER, WIDER), "unequal"),
}
# Kernels take smaller tiles for a head of over 128.
_WORK = {
    **dict.fromkeys(("16", "32"), 0.8),
    **dict.fromkeys((OTHER, NARROWER, WIDER), 2),
    **dict.fromkeys(("160", "192", "256", "192/128"), 3),
    "512": 6,
}

AXES = Axes(
    [
        *(Batch(), Layout(), Lengths(), Raggedness(), HeadDims(_DIMS, _WORK), Heads(), Dtype()),
        *feature_axes(),
        *(Gradients(), LogSumExp(), Strides()),
    ],
    make_case=Case,
    make_handling=Handling,
    smallest=Case(1, 1, 1, 1, 1, 1, 1),
)
