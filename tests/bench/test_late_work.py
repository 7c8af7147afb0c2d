"""Work that is still going on when the call returns is not inside its time."""

import threading

import torch

from tests.gate.honest import upcast
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.problem import Mode
from tritonbench_attn.verify.attempt import Observation
from tritonbench_attn.verify.calls import Calls
from tritonbench_attn.verify.case_inputs import CaseInputs


def test_a_timed_answer_is_judged_as_it_was_when_the_call_returned():
    may_go_on, threads = threading.Event(), []

    def attention(q, k, v):
        out = torch.zeros_like(q)
        threads.append(
            threading.Thread(target=lambda: may_go_on.wait() and out.copy_(upcast(q, k, v)))
        )
        threads[-1].start()
        return out

    case, cpu = Case.of(batch=1, n_heads=1, seq_len=8, d_head=16), torch.device("cpu")
    attempt = Attempt(make_backend(attention, name="late"), case, Mode.FWD_NO_GRAD, cpu, 0)
    calls = Calls(attempt, CaseInputs(case, attempt.mode, cpu, 0))
    try:
        list(calls.first())
        calls.write_new_values(1)
        seen = next(calls.timed_answer(calls.timed_call(), judges=True))
    finally:
        may_go_on.set()
    for thread in threads:
        thread.join()
    assert isinstance(seen, Observation) and not seen.answer["out"].any()
