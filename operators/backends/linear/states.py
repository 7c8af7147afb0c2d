"""States as servers store them: each head's is [Dv, Dk], and kernels update them in place."""

import torch
from torch import Tensor

from tritonbench_attn import annotate

from .calls import sequence_count


class States:
    """A case's states, and the slot of each sequence.

    The first `reserved` slots belong to no sequence, and padding has the index `reserved - 1`.
    """

    def __init__(
        self,
        q: Tensor,
        v: Tensor,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        state_indices: Tensor | None = None,
        *,
        reserved: int = 0,
    ) -> None:
        self._initial, self._reserved, self._device = initial_state, reserved, q.device
        count = sequence_count(q, cu_seqlens) if initial_state is None else len(initial_state)
        self._shape = (reserved + count, v.shape[2], v.shape[3], q.shape[3])
        self._pool: Tensor | None = None
        if state_indices is None:
            state_indices = torch.arange(count, dtype=torch.int32, device=q.device)
            if initial_state is not None:
                annotate(state="transposed at each call")
        else:
            assert initial_state is not None
            self._pool = self.current()
            # The pool is the backend's own copy. From here on that tensor is a view of ours, so
            # the harness restores and reads it in our layout, and no call has to convert it.
            initial_state.set_(self.as_result(self._pool))  # type: ignore[call-overload]
        self.slots = state_indices + reserved

    def current(self) -> Tensor:
        """Returns the states that a call starts from, which it may overwrite."""
        if self._pool is not None:
            return self._pool
        if self._initial is None:
            return torch.zeros(self._shape, dtype=torch.float32, device=self._device)
        stored = self.blank()
        self.as_result(stored).copy_(self._initial)
        return stored

    def given(self) -> Tensor | None:
        """Returns `current()`, or None if the case has no initial state."""
        return None if self._initial is None else self.current()

    def blank(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.float32, device=self._device)

    def as_result(self, stored: Tensor) -> Tensor:
        """Views stored states as the harness indexes them."""
        return stored[self._reserved :].mT
