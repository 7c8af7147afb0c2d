"""The user's own cases: exactly as `run` judges them, then in ways that only the gate does."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.recipes import can_be_drafted, edges
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial
from tritonbench_attn.verify.calls import as_run_does
from tritonbench_attn.verify.poison import Poison


def trials_of(case: Case, scope: Scope) -> Iterator[Trial]:
    yield Trial(case, None, as_run_does, poison=Poison.ALLOCATOR)
    if can_be_drafted(case) and not (case.dropout or case.score_mod):
        yield Trial(case, edges)
    if case.kv_lens or scope.claims("return_lse"):  # with NaN in a cache's unused slots
        yield Trial(case, None, lse=True)
