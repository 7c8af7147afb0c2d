"""Which values a linear trial is run on, and how they are passed. A case does not say."""

from dataclasses import dataclass

# The regimes of each kind of value. The first is that of `run`.
REGIMES = {
    # "weak" is often exactly 0, and "resets" has single tokens that wipe out the state.
    "decay": ("usual", "weak", "strong", "resets"),
    "beta": ("below 1", "up to 2", "often 0 or 1"),
    # "alike" keys make a chunk's triangular system hard. "uneven" ones are not of unit length.
    "keys": ("normalised", "alike", "uneven"),
    "magnitude": ("unit", "large", "small"),  # of v and of the initial state
}


@dataclass(frozen=True)
class Values:
    decay: str = "usual"
    beta: str = "below 1"
    keys: str = "normalised"
    magnitude: str = "unit"
    has_state_gradient: bool = False  # the loss depends on the final state too
    mixes_in_padding: bool = True  # padding requests lie among the others, and not after them
    gradients: bool = False  # a generated trial has a backward
    memory: str = "contiguous"  # and these strides
