"""Each probe of linear attention finds the faults that it is there for, and no others."""

import functools

import pytest
import torch

from tests.families.linear import mutants
from tests.families.linear.kernels import HONEST, Chunked, Recurrent, chunked
from tests.gate.running import first, gate, problems_with
from tritonbench_attn.families.linear.axes import AXES
from tritonbench_attn.families.linear.case import VARIANTS
from tritonbench_attn.families.linear.family import FAMILY

pytestmark = pytest.mark.slow


class Wrapped(Chunked):
    """The honest kernel, on other arguments or with other results."""

    def serve(self, call):
        self.change(call)
        return self.finish(call, super().serve(call))

    def change(self, call):
        pass

    def finish(self, call, results):
        return results


class ClampsTheDecay(Wrapped):
    def change(self, call):
        call.log_decay = call.log_decay.clamp(min=-10)


class DividesByTheDecay(Chunked):
    def running_sum(self, g):
        return -(-g.cumsum(2)).exp().log()


class InvertsByDoubling(Chunked):
    def inverse(self, system, identity):
        power, inverse = identity - system, 2 * identity - system
        for _ in range(5):
            power = (power @ power).bfloat16().float()
            inverse = inverse + inverse @ power
        return inverse


class ZeroScaleIsNone(Wrapped):
    def change(self, call):
        call.scale = call.scale or None


class SumsIn16Bits(Chunked):
    def running_sum(self, g):
        return g.cumsum(2).bfloat16().float()


class StateIn16Bits(Recurrent):
    def carried(self, state):
        return state.bfloat16().float()


class RoundsTheFinalState(Wrapped):
    def finish(self, call, results):
        return (
            results
            if call.state_indices is not None
            else (results[0], results[1].bfloat16().float())
        )


class WrongAtDim88(Wrapped):
    def change(self, call):
        call.v = call.v * 1.1 if call.v.shape[3] == 88 else call.v


class AtMost64Heads(Wrapped):
    def change(self, call):
        call.v = call.v * (torch.arange(call.v.shape[1]) < 64)[:, None, None]


class SlotsIn16Bits(Wrapped):
    def change(self, call):
        if call.state_indices is not None:
            call.state_indices = call.state_indices.short().int()


class PoolOffsetsIn32Bits(Wrapped):
    def change(self, call):
        if call.state_indices is not None:
            stride = call.initial_state.stride(0)
            call.state_indices = call.state_indices * stride // stride


class TakesTheStateAsContiguous(Wrapped):
    def change(self, call):
        if (state := call.initial_state) is not None and state.mT.is_contiguous():
            call.initial_state = state.mT.view(state.shape)


class CachesItsEdges(Wrapped):
    def change(self, call):
        if call.cu_seqlens is not None:
            call.cu_seqlens = self.copy_of(call.cu_seqlens)

    copy_of = staticmethod(functools.lru_cache(1)(torch.clone))


class WritesItsInitialState(Wrapped):
    def finish(self, call, results):
        if call.initial_state is not None and call.state_indices is None:
            call.initial_state.data.copy_(results[1])
        return results


class DetachesTheFinalState(Wrapped):
    def finish(self, call, results):
        return results if call.state_indices is not None else (results[0], results[1].detach())


class ReturnsNoState(Wrapped):
    def finish(self, call, results):
        return results if call.state_indices is not None else results[0]


class NeedsQToRequireGrad(Wrapped):
    def change(self, call):
        if not call.q.requires_grad:
            call.beta = 0 * call.beta + call.beta.detach()


@pytest.mark.parametrize(
    ("probe", "variant", "faulty"),
    [
        ("decay", "mamba2", ClampsTheDecay),
        ("decay", "gla", DividesByTheDecay),
        ("correction", "delta", InvertsByDoubling),
        ("scale", "gdn", ZeroScaleIsNone),
        ("accumulation", "kda", SumsIn16Bits),
        ("accumulation", "gdn", StateIn16Bits),
        ("accumulation", "mamba2", StateIn16Bits),
        ("handover", "gdn", RoundsTheFinalState),
        ("handover", "gla", RoundsTheFinalState),
        ("sweep", "mamba2", WrongAtDim88),
        ("models", "mamba2", AtMost64Heads),
        ("long", "mamba2", SlotsIn16Bits),
        ("offsets", "mamba2", PoolOffsetsIn32Bits),
        ("strides", "gdn", TakesTheStateAsContiguous),
        ("state", "gdn", CachesItsEdges),
        ("training", "gdn", NeedsQToRequireGrad),
        ("combinations", "gdn", WritesItsInitialState),
        ("combinations", "gdn", DetachesTheFinalState),
        ("combinations", "gdn", ReturnsNoState),
    ],
)
def test_a_probe_finds_its_fault(probe, variant, faulty):
    assert first(gate(faulty().backend(variant), probe).rows())


@pytest.fixture(scope="module")
def generated():
    """One plan serves every fault, as making it takes longer than finding one."""
    kernel = mutants.Faulty("the output is 4% too large", lambda _: True)
    return kernel, gate(kernel.backend("gdn"), "combinations")


@pytest.mark.parametrize("fault", mutants.FAULTS | mutants.FAULTS_OF_DELTA_RULES)
def test_the_generated_trials_find_each_usual_fault(generated, fault):
    kernel, driver = generated
    needed = (mutants.FAULTS | mutants.FAULTS_OF_DELTA_RULES)[fault][2] or "True"
    vars(kernel).update(vars(mutants.Faulty(fault, lambda c: mutants.holds(needed, c))))
    failure = first(row for step in driver.plan.steps for row in driver.run(step))
    assert failure and failure.status == "ok"


@pytest.mark.parametrize(("variant", "name"), list(zip(VARIANTS, reversed(HONEST), strict=True)))
def test_an_honest_kernel_passes_the_extremes(variant, name):
    probes = ("decay", "correction", "scale", "handover", "training")
    assert not problems_with(gate(HONEST[name].backend(variant), *probes).rows())


@pytest.mark.integration
def test_an_honest_kernel_passes_the_whole_gate():
    assert not problems_with(gate(chunked.backend("gdn")).rows())


def test_every_level_gets_a_fair_share_of_the_generated_trials(generated):
    plan = generated[1].plan
    settings = [AXES.setting_of(step.case, step.handling) for step in plan.steps]
    for factor, levels in plan.space.factors.items():
        for level in levels:
            assert sum(setting[factor] == level for setting in settings) >= 6, (factor, level)


def test_a_kernels_limits_never_make_a_trial_huge():
    backend = chunked.backend("gdn", head_dims=[128], seq_multiple=64)
    steps = [step for step in gate(backend, "long").plan.steps if not step.obstacle]
    assert max(step.case.seq_len for step in steps) > 2**16
    assert max(FAMILY.input_bytes(step.case) for step in steps) <= 2**28


def test_a_kernel_may_return_no_state_if_it_takes_none():
    def kernel(q, k, v, *, log_decay):
        return chunked(q, k, v, log_decay=log_decay)[0]

    backend = mutants.make_backend(kernel, name="kernel", variants=["mamba2"])
    assert not problems_with(gate(backend, "combinations", level="quick").rows())


class SpoilsPaddingOutputs(Wrapped):
    def finish(self, call, results):
        if call.state_indices is not None and call.cu_seqlens is None:
            results[call.state_indices < 0] = torch.nan
        return results


def test_a_padding_requests_output_is_not_judged():
    rows = list(gate(SpoilsPaddingOutputs().backend("gdn"), "training").rows())
    assert any(row.case.padding for row in rows) and not problems_with(rows)


class InTf32(Chunked):
    def scan(self, call, state, q, k, *others):
        return super().scan(call, state, q, k.half().float(), *others)


def test_fp32_is_judged_as_fp32():
    def rows(kernel):
        return gate(kernel.backend("gdn", dtypes=["fp32"]), "decay", "training").rows()

    assert not problems_with(rows(chunked))
    assert first(rows(InTf32()))


class _FromDqAndDk(torch.autograd.Function):
    """Takes the gradient of log_decay as a running sum of `q dq - k dk`, from 16-bit dq and dk."""

    @staticmethod
    def forward(ctx, q, k, v, log_decay):
        ctx.save_for_backward(q, k, v, log_decay)
        return chunked(q, k, v, log_decay=log_decay)[0]

    @staticmethod
    def backward(ctx, grad):
        *qkv, log_decay = (each.detach().requires_grad_() for each in ctx.saved_tensors)
        with torch.enable_grad():
            dq, dk, dv = torch.autograd.grad(chunked(*qkv, log_decay=log_decay)[0], qkv, grad)
        terms = (qkv[0].float() * dq - qkv[1].float() * dk).sum(3)
        return dq, dk, dv, terms.flip(2).cumsum(2).flip(2)


def test_a_decay_gradient_that_cancels_in_16_bits_is_imprecise():
    def kernel(q, k, v, *, log_decay):
        return _FromDqAndDk.apply(q, k, v, log_decay)

    backend = mutants.make_backend(kernel, name="kernel", variants=["mamba2"], gqa=False)
    rows = list(gate(backend, "decay").rows())
    assert "dlog_decay" in first(rows, "imprecise").summary
    assert not problems_with(rows, ("pass", "imprecise"))


class TakesTheFactor(Wrapped):
    def change(self, call):
        call.log_decay = call.log_decay.abs().clamp(min=1e-30).log()


class TransposesItsStates(Wrapped):
    def change(self, call):
        if call.initial_state is not None:
            call.initial_state = call.initial_state.mT

    def finish(self, call, results):
        return results if call.state_indices is not None else (results[0], results[1].mT)


@pytest.mark.parametrize(
    ("faulty", "text"), [(TakesTheFactor, "as the factor"), (TransposesItsStates, "[N, H, Dv, Dk]")]
)
def test_a_usual_slip_is_named_and_its_failure_is_shrunk(faulty, text):
    driver = gate(faulty().backend("gdn"), "scale", shrink=True)
    assert first(list(driver.rows()))
    causes, slip = driver.diagnose()
    assert text in slip
    assert causes[0].shrunk.smallest["case"]["seq_len"] <= 2
