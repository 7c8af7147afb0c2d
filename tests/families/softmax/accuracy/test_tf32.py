import pytest
import torch

from tritonbench_attn.hardware import tf32


@pytest.mark.parametrize(("switch", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_either_switch_is_turned_off_consistently_and_put_back(switch, value):
    matmul, original = torch.backends.cuda.matmul, tf32.read_state()
    try:
        setattr(matmul, switch, value)
        theirs = tf32.read_state()
        with tf32.true_fp32(torch.device("cpu")):
            assert matmul.allow_tf32 is False  # this read raises if the switches disagree
        assert tf32.read_state() == theirs and getattr(matmul, switch) == value
    finally:
        tf32.write_state(original)
    assert matmul.allow_tf32 is False
