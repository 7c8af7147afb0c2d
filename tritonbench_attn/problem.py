"""Which passes are checked and timed."""

from enum import StrEnum


class Mode(StrEnum):
    FWD = "fwd"
    BWD = "bwd"
    FWD_BWD = "fwd_bwd"
    FWD_NO_GRAD = "fwd_no_grad"

    @property
    def has_backward(self) -> bool:
        return self in (Mode.BWD, Mode.FWD_BWD)
