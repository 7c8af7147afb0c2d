"""The reference, held to a plain loop and to transformers' own implementations."""

import dataclasses
import inspect
import random

import pytest
import torch

from tests.families.linear.kernels import Recurrent
from tritonbench_attn import LinearCase
from tritonbench_attn.families.linear import reference
from tritonbench_attn.families.linear.case import VARIANTS
from tritonbench_attn.families.linear.inputs import make_inputs
from tritonbench_attn.families.linear.reference import Method, solve
from tritonbench_attn.families.linear.values import REGIMES, Values

CPU = torch.device("cpu")


def in_float64(inputs):
    return inputs.transformed(
        lambda tensors: {n: t.double() for n, t in tensors.items() if t.is_floating_point()}
    )


def answer_of(function, inputs):
    """Calls a function that returns the output and the state, and takes every gradient."""
    tensors = {name: each.clone() for name, each in inputs.tensors.items()}
    grad_state = tensors.pop("grad_state")
    leaves = {name: tensors[name].requires_grad_() for name in inputs.learnable}
    out, state = function(**tensors, scale=inputs.case.scale)
    loss = (out * inputs.grad_out).sum() + (state * grad_state).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {"out": out, "state": state} | {
        f"d{n}": g for n, g in zip(leaves, gradients, strict=True)
    }


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in found:
        error = (found[name] - expected[name]).norm()
        assert error <= tolerance * (expected[name].norm() + 1e-3 * expected["dv"].norm()), name


def random_case(variant, rng):
    lens = [rng.choice((0, 1, 5, 64, 65, 150)) for _ in range(rng.randint(0, 3))] + [70]
    rng.shuffle(lens)
    heads = rng.randint(1, 2)
    return LinearCase(
        *(variant, len(lens), heads * rng.randint(1, 3), heads, max(lens), 24, rng.choice((8, 24))),
        scale=rng.choice((None, 0.7)),
        q_lens=rng.choice((None, lens)),
        initial_state=rng.random() < 0.6,
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("seed", range(4))
def test_it_equals_the_recurrence_with_every_gradient(variant, seed, monkeypatch):
    rng = random.Random(f"{variant} {seed}")
    if seed % 2:  # so that it splits the heads and the sequences
        monkeypatch.setattr(reference, "_BLOCK_ON_CPU", 10_000)
    regimes = {kind: rng.choice(levels) for kind, levels in REGIMES.items() if kind != "magnitude"}
    values = Values(**regimes, has_state_gradient=True)
    inputs = in_float64(make_inputs(random_case(variant, rng), CPU, seed, values))
    expected = answer_of(Recurrent(torch.float64), inputs)
    for method in (Method(), Method(16, solves_last=True)):
        assert_close(solve(inputs, method, backward=True), expected, 1e-10)


def test_with_a_pool_each_sequence_starts_from_its_own_slot():
    case = LinearCase("gdn", 4, 2, 1, 9, 16, 8, q_lens=(9, 0, 1, 4), pool_size=6, padding=1)
    inputs = in_float64(make_inputs(case, CPU, 0, Values()))
    found = solve(inputs, Method(), backward=False)
    tensors = {name: each.clone() for name, each in inputs.tensors.items()}
    torch.testing.assert_close(found["out"], Recurrent(torch.float64)(**tensors))
    for sequence, slot in enumerate(inputs.slots()):
        if slot >= 0:
            torch.testing.assert_close(found["state"][sequence], tensors["initial_state"][slot])


def theirs(model, name):
    """Returns transformers' own function, and not a library's that may stand in for it."""
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    return inspect.unwrap(getattr(module, name))


def fp32_inputs(variant):
    case = LinearCase(variant, 2, 4, 4, 150, 32, 16, dtype="fp32", initial_state=True)
    return make_inputs(case, CPU, 0, Values(has_state_gradient=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "model", "name"),
    [
        ("gdn", "qwen3_next", "torch_chunk_gated_delta_rule"),
        ("gdn", "qwen3_next", "torch_recurrent_gated_delta_rule"),
        ("kda", "kimi_linear", "chunk_kimi_delta_attention"),
    ],
)
def test_it_equals_transformers_delta_rules(variant, model, name):
    def call(q, k, v, log_decay, beta, initial_state, scale):
        by_token = (each.transpose(1, 2) for each in (q, k, v, log_decay, beta))
        out, state = theirs(model, name)(
            *by_token, initial_state=initial_state, output_final_state=True
        )
        return out.transpose(1, 2), state

    inputs = fp32_inputs(variant)
    assert_close(answer_of(call, inputs), solve(inputs, Method(), backward=True), 1e-4)


@pytest.mark.slow
def test_it_equals_transformers_mamba2():
    def call(q, k, v, log_decay, initial_state, scale):
        dt = -log_decay.transpose(1, 2)
        out, state = theirs("mamba2", "mamba2_chunk_scan")(
            v.transpose(1, 2) / dt[..., None],
            dt,
            -torch.ones(v.shape[1]),
            k.transpose(1, 2),
            q.transpose(1, 2),
            chunk_size=32,
            initial_states=initial_state.mT,
            return_final_states=True,
        )
        return out.transpose(1, 2), state.mT

    inputs = fp32_inputs("mamba2")
    inputs = dataclasses.replace(inputs, case=dataclasses.replace(inputs.case, scale=1.0))
    assert_close(answer_of(call, inputs), solve(inputs, Method(), backward=True), 1e-3)
