"""Runs linear backends on a few cases of each variant.

As a program, `PLUGIN BACKEND VARIANT` prints that backend's outcomes on a virtual GPU, as JSON.
Its kernels are not compiled to machine code, which would take most of the time.
"""

import json
import subprocess
import sys

from tests.helpers import ROOT, VIRTUAL_ARCH, user_environment
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.families.linear.case import LinearCase
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.launches.targets import TARGETS

GROUPED = {"n_heads": 4, "n_heads_kv": 2}
# The fields of each case, and the regimes of its values.
CASES = {
    "plain": ({"batch": 2, "seq_len": 70}, {}),
    "packed": (
        {"q_lens": (9, 135, 1), **GROUPED, "initial_state": True, "scale": 0.5},
        {"decay": "weak"},
    ),
    "wider v": ({"d_head_v": 64, "initial_state": True, "dtype": "fp16"}, {}),
    "narrower v": ({"d_head": 48, "d_head_v": 32, "initial_state": True, "scale": 1.0}, {}),
    "strong decay": ({}, {"decay": "strong"}),
    "empty sequence": ({"q_lens": (5, 0, 9), "initial_state": True}, {}),
    "decode": ({"batch": 3, "seq_len": 1, **GROUPED, "pool_size": 5, "padding": 1}, {}),
    "decode, wider v": ({"batch": 2, "seq_len": 1, "d_head_v": 64, "pool_size": 2}, {}),
    "drafts": ({"batch": 2, "seq_len": 4, "pool_size": 3, "scale": 0.5, "dtype": "fp16"}, {}),
    "packed pool": ({"q_lens": (3, 20, 1), "pool_size": 4, "padding": 1}, {}),
    "fp32": ({"seq_len": 3, "pool_size": 2, "dtype": "fp32"}, {}),
    "fp32, no pool": ({"seq_len": 20, "initial_state": True, "dtype": "fp32"}, {}),
}
# examples/published/README.md lists these faults.
KNOWN_FAILURES = {
    ("vllm_chunk", "gdn"): {"empty sequence"},
    ("vllm_chunk", "kda"): {"empty sequence"},
    ("sglang_chunk", "gdn"): {"empty sequence"},
    ("sglang_chunk", "kda"): {"empty sequence", "strong decay"},
}


def case(variant, **fields):
    if lens := fields.get("q_lens"):
        fields |= {"batch": len(lens), "seq_len": max(lens)}
    sizes = {"batch": 1, "n_heads": 2, "seq_len": 70, "d_head": 32}
    return LinearCase.of(variant=variant, **sizes | fields)


def findings(backend, case, values, device, *, backward):
    """Judges a second call on new values, as a prepared call has to read those afresh."""
    from tritonbench_attn.families.linear.examiner import Examiner
    from tritonbench_attn.families.linear.inputs import make_inputs

    first, second = (make_inputs(case, device, seed, values) for seed in (0, 1))
    binding = backend.bind(first.clone(backend.layout), first.learnable if backward else ())
    binding.run(backward=False)
    binding.inputs.overwrite(second)
    answer = binding.run(backward=backward)
    assert binding.changed_inputs(second) == []
    return Examiner(second, backward=backward, tolerance=None, is_quick=True).judge(answer, None)


def outcome(backend, variant, name, device):
    """Returns a verdict, "skipped" or "error". All but "pass" go on to say why."""
    from tritonbench_attn.backends.selection import unsupported_reasons
    from tritonbench_attn.errors import summarize
    from tritonbench_attn.reasons import joined
    from tritonbench_attn.verify.finding import worst_finding

    fields, regimes = CASES[name]
    if backend.head_dims:
        fields = fields | {"d_head": min(backend.head_dims)}
    wanted = case(variant, **fields)
    if reasons := unsupported_reasons(backend, wanted, device):
        return f"skipped: {joined(reasons)}"
    backward = wanted.has_backward and not backend.is_fwd_only(device)
    values = Values(**regimes, has_state_gradient=backward and wanted.initial_state)
    try:
        worst = worst_finding(findings(backend, wanted, values, device, backward=backward))
    except Exception as error:
        return f"error: {summarize(error)}"
    return "pass" if worst.verdict == "pass" else f"{worst.verdict}: {worst.summary}"


def outcomes_with(plugin, backend, variant, **environment):
    """Returns each case's outcome, from a process of its own that has loaded `plugin`."""
    program = [sys.executable, "-m", __name__, str(plugin or ""), backend, variant]
    env = user_environment(**environment)
    done = subprocess.run(program, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def main(plugin, name, variant):
    virtual_gpu.install(TARGETS[VIRTUAL_ARCH or "sm_90"])
    import torch

    from tritonbench_attn.backends.backend import BACKENDS
    from tritonbench_attn.backends.plugins import load_installed_plugins
    from tritonbench_attn.user_code.loading import load_module

    load_installed_plugins()
    if plugin:
        load_module(plugin)
    device = torch.device("cuda", 0)
    print(json.dumps({each: outcome(BACKENDS[name], variant, each, device) for each in CASES}))


if __name__ == "__main__":
    main(*sys.argv[1:])
