"""The ways in which softmax cases differ. `gate/axis.py` says what the gate does with each."""

from tritonbench_attn.families.softmax.axes.features import feature_axes
from tritonbench_attn.families.softmax.axes.handling import Gradients, Handling, LogSumExp, Strides
from tritonbench_attn.families.softmax.axes.heads import HeadDims, Heads
from tritonbench_attn.families.softmax.axes.shapes import (
    Batch,
    Dtype,
    Layout,
    Lengths,
    Raggedness,
)
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.gate.axis import Axes

AXES = Axes(
    [
        *(Batch(), Layout(), Lengths(), Raggedness(), HeadDims(), Heads(), Dtype()),
        *feature_axes(),
        *(Gradients(), LogSumExp(), Strides()),
    ],
    make_case=Case,
    make_handling=Handling,
    smallest=Case(1, 1, 1, 1, 1, 1, 1),
)
