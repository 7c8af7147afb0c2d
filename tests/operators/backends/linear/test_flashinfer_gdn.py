"""FlashInfer's GDN adapters, on its real Python over stand-ins for its kernels."""

import pytest
import torch

from tests.operators.backends.linear.matrix import outcomes_with
from tests.operators.backends.matrix import STAND_INS, faults, passed
from tritonbench_attn_operators.backends.linear.flashinfer import flashinfer_recurrent

MUST_RUN = {
    "flashinfer_chunk": {
        *("plain", "packed", "strong decay", "empty sequence"),
        *("decode", "drafts", "packed pool"),
    },
    "flashinfer_recurrent": {"decode"},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", MUST_RUN)
def test_each_argument_reaches_the_kernel(backend):
    found = outcomes_with(STAND_INS / "flashinfer_gdn_plugin.py", backend, "gdn")
    assert faults(found) == {}
    assert passed(found) == MUST_RUN[backend]


def test_a_beta_that_no_sigmoid_gives_is_declined():
    unread = dict.fromkeys(("q", "k", "v", "log_decay", "initial_state", "state_indices"))
    with pytest.raises(NotImplementedError, match="beta is at most 1"):
        flashinfer_recurrent(beta=torch.tensor([0.5, 1.5]), **unread)
