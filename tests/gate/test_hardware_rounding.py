"""Emulations of the arithmetic of shipped GPU kernels, and the verdict that each deserves."""

import math

import pytest
import torch

from tests.gate import honest
from tests.gate.complete import Complete
from tests.gate.running import CPU, first, gate, problems_with
from tests.gate.tiled import Tiled
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.families.softmax.probes.accumulation import coherent
from tritonbench_attn.families.softmax.trials.recipes import draw, edges, edges_and_middle
from tritonbench_attn.families.softmax.trials.trial import shape
from tritonbench_attn.problem import Mode
from tritonbench_attn.verify.calls import as_run_does
from tritonbench_attn.verify.poison import Poison
from tritonbench_attn.verify.verifier import verify


class SplitKv(Complete):
    """flash-attn 2's split path: each part is weighted by exp(its lse - the whole lse), in fp32."""

    def __init__(self, keys, least=-math.inf):
        self.keys, self.least = keys, least

    def softmax(self, s, x):
        parts = x.split(self.keys, 2)
        lses = [part.logsumexp(2, keepdim=True).clamp(min=self.least) for part in parts]
        whole = torch.cat(lses, 2).logsumexp(2, keepdim=True)
        shares = ((lse - whole).exp() for lse in lses)
        own = (part.softmax(2).nan_to_num(0) for part in parts)
        return torch.cat([share * weights for share, weights in zip(shares, own, strict=True)], 2)


@pytest.mark.parametrize("keys", [32, 64, 128])
def test_the_rounding_of_an_fp32_lse_is_no_finite_stand_in(keys):
    rows = list(gate(SplitKv(keys), "running_max", modes=(Mode.FWD_NO_GRAD,)).rows())
    assert not problems_with(rows, ("pass", "imprecise"))
    assert "rounding of an fp32 log-sum-exp" in first(rows, "imprecise").accuracy["summary"]


def test_a_finite_stand_in_for_an_empty_split_still_fails():
    assert first(gate(SplitKv(64, least=-1e6), "running_max", modes=(Mode.FWD_NO_GRAD,)).rows())


class CoarseDropout(Complete):
    def __init__(self, rate, rescales_for=None):
        self.rate, self.rescales_for = rate, rescales_for

    def drop(self, s, weights):
        if not s.dropout_p:
            return weights
        kept = torch.rand(weights.shape) >= self.rate
        return weights * kept / (1 - (self.rescales_for or s.dropout_p))


def as_run(kernel, case, mode):
    attempt = Attempt(make_backend(kernel, name="kernel"), case, mode, CPU, 0)
    return verify(attempt, as_run_does(attempt), torch.enable_grad, Poison.OFF)


@pytest.mark.parametrize(
    ("p", "kernel", "verdict", "says"),
    [
        # flash-attn 2 keeps a weight if a random byte is at most floor(255 (1 - p)).
        (0.01, CoarseDropout(3 / 256), "imprecise", "really drops 0.01172"),
        (0.1, CoarseDropout(1 / 16), "imprecise", "really drops 0.0625"),
        (0.1, CoarseDropout(1 / 16, rescales_for=1 / 16), "imprecise", "0.0625"),
        (0.1, CoarseDropout(0.1), "pass", ""),
        (0.1, CoarseDropout(0.2), "fail", "with dropout"),
        (0.01, CoarseDropout(0), "fail", "with dropout"),
    ],
)
@pytest.mark.slow
def test_a_dropout_threshold_of_few_bits_is_imprecise(p, kernel, verdict, says):
    torch.manual_seed(0)
    outcome = as_run(kernel, shape(512, 64, heads=(16, 16), dim=32, dropout=p), Mode.FWD_BWD)
    assert outcome.verdict == verdict and says in outcome.summary


def tensor_core(a, b, products, bits, acc=None):
    """`acc + a @ b`. Each step aligns its terms to the largest, and truncates them to `bits`."""

    def truncated(x, like, bits):
        unit = torch.exp2(torch.frexp(like).exponent.double() - 1 - bits)
        return (x / unit).trunc() * unit

    acc = torch.zeros(*a.shape[:-1], b.shape[-1]).double() if acc is None else acc
    for x, y in zip(a.double().split(products, -1), b.double().split(products, -2), strict=True):
        terms = torch.cat([x[..., None] * y[..., None, :, :], acc[..., None, :]], -2)
        acc = truncated(terms, terms.abs().amax(-2, keepdim=True), bits).sum(-2)
        acc = truncated(acc, acc, min(bits, 23))
    return acc


AMPERE, HOPPER, HOPPER_FP8 = (8, 24), (16, 25), (32, 13)


class OnTensorCores(Complete):
    """With `tile`, the sum is moved to an fp32 register after that many keys."""

    def __init__(self, core, tile=None):
        self.core, self.tile = core, tile

    def softmax(self, s, x):
        weights = (x - x.amax(2, keepdim=True)).exp()
        s.total = weights.sum(2, keepdim=True)
        return weights

    def mix(self, s, weights, v):
        dtype = torch.float16 if s.q_descale is None else torch.float8_e4m3fn
        tile = self.tile or v.shape[1]
        tiles = zip(weights.to(dtype).split(tile, 2), v.split(tile, 1), strict=True)
        return (sum(tensor_core(p, part, *self.core) for p, part in tiles) / s.total).float()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("core", "keys", "values"),
    [
        (AMPERE, 2**16, coherent),
        (HOPPER, 2**17, coherent),
        pytest.param(HOPPER, 2**19, None, marks=pytest.mark.integration),
    ],
)
def test_the_truncation_of_a_long_sum_passes(core, keys, values):
    case = shape(64 if values is None else 8, keys, heads=(1, 1), dim=16, dtype="fp16")
    inputs = draw(values, case, CPU, 0)
    binding = Binding(make_backend(OnTensorCores(core), name="kernel"), inputs.clone())
    answer, oracle = binding.run(backward=False), Oracle(inputs, backward=False)
    assert oracle.judge(answer)[0].verdict == "pass"
    oracle = Oracle(inputs, backward=False)
    oracle.solution.most_keys = 0  # which leaves out the term for the length
    assert oracle.judge(answer)[0].verdict != "pass"


def test_a_short_sum_gets_no_more_room():
    inputs = make_inputs(shape(64, 4096, heads=(1, 1), dtype="fp16"), "cpu")
    oracle = Oracle(inputs, backward=False)
    out = (oracle.expected["out"] * (1 - 5e-4)).half().view(1, 1, 64, 64)
    assert oracle.judge({"out": out})[0].verdict != "pass"


@pytest.mark.slow
def test_a_sum_that_stays_in_hoppers_fp8_accumulator_fails():
    def rows(kernel):
        return [row for n in (6, 7) for row in gate(kernel, "accumulation", trial=n).rows()]

    assert first(rows(OnTensorCores(HOPPER_FP8)))
    assert not problems_with(rows(OnTensorCores(HOPPER_FP8, tile=128)))


@pytest.mark.parametrize("kernel", [honest.prescaled_128, Tiled(128, prescale=1 / 3)])
def test_channels_of_one_size_round_alike_in_a_scaled_q(kernel):
    """One row that aims at one key has a single size, so its logits all stretch by one factor."""
    for seed in range(30):
        case = shape(
            1,
            600,
            heads=(1, 1),
            dim=128,
            scale=0.1 + seed / 200,
            window=(seed % 2 * 400, 0),
            sinks=True,
        )
        inputs = draw(edges, case, CPU, seed)
        binding = Binding(make_backend(kernel, name="kernel"), inputs.clone(), return_lse=True)
        findings = Oracle(inputs, backward=False).judge(binding.run(backward=False))
        assert {finding.verdict for finding in findings} == {"pass"}, seed


class AddsItsSinkLast(Complete):
    """Rounds the weights to fp8 under the largest score, as a kernel's loop over the keys does."""

    def mix(self, s, weights, v):
        top = weights.amax(2, keepdim=True)
        return (weights / top).to(torch.float8_e4m3fn).float() @ v * top


def test_tied_fp8_weights_may_be_rounded_before_the_sink_is_added():
    case = shape(64, 4100, heads=(1, 1), dim=16, dtype="fp8", sinks=True, v_from_k=True)
    backend = make_backend(AddsItsSinkLast(), name="kernel")
    for seed in range(12):
        inputs = draw(edges_and_middle, case, CPU, seed)
        answer = Binding(backend, inputs.clone()).run(backward=False)
        (finding,) = Oracle(inputs, backward=False).judge(answer)
        assert finding.verdict == "pass", (seed, finding.summary)
