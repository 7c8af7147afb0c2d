"""A report to act on: failures by cause, the wrapper's slips, and what a team chose to overlook."""

import dataclasses
import math
import re

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.gate.running import CPU, gate, problems_with, shrunk
from tests.helpers import cli
from tritonbench_attn import check
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.signatures import backend_for_signature
from tritonbench_attn.families.softmax.trials.trial import shape
from tritonbench_attn.gate.causes import causes_of, with_shrunk
from tritonbench_attn.gate.in_process import ThisProcess
from tritonbench_attn.gate.requests import FindSlip
from tritonbench_attn.gate.steps import GateJob
from tritonbench_attn.gate.waivers import Waiver, read_waivers
from tritonbench_attn.results.row import Row


def attention(q, k, v, *, causal=False, window=None, scale=None, return_lse=False):
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    x = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    rows, keys = (torch.arange(n, device=q.device) for n in x.shape[2:])
    behind = rows[:, None] + len(keys) - len(rows) - keys
    left, right = window or (-1, -1)
    seen = (behind >= 0) | (not causal)
    seen = seen & ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    x = x.masked_fill(~seen, torch.finfo(x.dtype).min)
    out = ((x.softmax(-1) * seen) @ v).to(q.dtype)
    lse = x.detach().logsumexp(-1).masked_fill(~seen.any(-1), -math.inf)
    return (out, lse) if return_lse else out


def three_faults(q, k, v, *, causal=False, window=None):
    if q.shape[3] > 128:
        raise ValueError("too wide")
    out = attention(q, k, v, causal=causal, window=window if causal else None)
    return out * 1.25 if k.shape[2] > 4096 and q.dtype == torch.float16 else out


@pytest.mark.slow
@pytest.mark.integration
def test_failures_are_grouped_by_what_they_share_and_each_group_has_a_shrunk_example():
    the_gate = gate(three_faults, "combinations", "window", shrink=True)
    rows = list(the_gate.rows())
    causes = causes_of(rows)
    assert sum(len(cause.rows) for cause in causes) == sum(row.verdict == "fail" for row in rows)
    words = [cause.description.partition(" failures")[2].partition(";")[0] for cause in causes]
    assert re.fullmatch(", all with a window.* and no causal mask", words[0])
    assert words[1].startswith(" raised at") and "head dim of over 128" in words[1]
    assert "fp16" in words[2] and "over 4,096 keys" in words[2]
    # A single query shows the first fault only with a left bound, which can be a group of its own.
    assert len(causes) <= 4
    for cause in causes[3:]:
        assert all(row.case.window and not row.case.causal for row in cause.rows)
    diagnosis = the_gate.diagnose()
    assert {cause.shrunk.smallest["case"]["n_heads"] for cause in diagnosis.causes} == {1}
    assert diagnosis.slip is None


def test_a_heading_that_the_smallest_case_disproves_is_replaced():
    def row(verdict, keys, **features):
        case = shape(40, keys, **features)
        names = {"op": "op", "case_id": case.id, "backend": "kernel", "mode": "fwd", "probe": "p"}
        return Row(case=case, accuracy={"verdict": verdict}, **names)

    # By chance, the fault of ALiBi has shown only on long cases, and missed a few short ones.
    rows = [row("fail", 300, alibi=True)] * 20 + [row("pass", 50, alibi=True)] * 3
    rows += [row("pass", 50)] * 60
    (cause,) = causes_of(rows)
    assert "keys" in cause.description
    smallest = {"case": shape(2, 2, alibi=True).to_dict(), "repro": None}
    shrunk = dataclasses.replace(cause.example, accuracy={"verdict": "fail", "smallest": smallest})
    description = with_shrunk(cause, shrunk, rows).description
    assert description == "20 failures, all with ALiBi; 3 such trials passed"


def one_line_raises(q, k, v):
    if q.shape[3] > 128 or k.shape[2] > 4096:
        raise ValueError(f"cannot take {k.shape[2]} keys")
    return attention(q, k, v)


@pytest.mark.slow
def test_one_exception_from_one_line_is_one_cause():
    rows = list(gate(one_line_raises, "combinations").rows())
    (cause,) = causes_of(rows)
    assert re.search(r"failures raised at .*, \d+ of them with ", cause.description)


def two_lines_raise(q, k, v):
    if k.shape[2] < 3:
        raise ValueError("too short")
    if q.shape[3] > 128:
        raise ValueError("too wide")
    return attention(q, k, v)


def test_a_failure_does_not_shrink_to_another_fault():
    smallest = shrunk(two_lines_raise, "head_dims")[0].smallest["case"]
    assert smallest["seq_len_kv"] == 3 and smallest["d_head"] > 128


def slip_of(kernel):
    backend = backend_for_signature(kernel, "kernel")
    return ThisProcess(backend, CPU).ask(FindSlip(GateJob("kernel", CheckConfig()), "bf16"))


def base_2(q, k, v, *, return_lse=False):
    out, lse = attention(q, k, v, return_lse=True)
    return (out, lse / math.log(2)) if return_lse else out


def short_window(q, k, v, *, causal=False, window=None):
    return attention(q, k, v, causal=causal, window=window and (max(0, window[0] - 1), window[1]))


def dealt(q, k, v):
    return attention(q, *(t.repeat(1, q.shape[1] // t.shape[1], 1, 1) for t in (k, v)))


SLIPS = {
    "takes q, k and v as [B, S, H, D]": lambda q, k, v: sdpa(
        *(t.transpose(1, 2) for t in (q, k, v))
    ).transpose(1, 2),
    "returns [B, S, H, D]": lambda q, k, v: attention(q, k, v).transpose(1, 2),
    "top-left": lambda q, k, v, causal=False: sdpa(q, k, v, is_causal=causal, enable_gqa=True),
    "base 2": base_2,
    "never scaled": lambda q, k, v: attention(q, k, v, scale=1.0),
    "applied twice": lambda q, k, v: attention(q / 8, k, v),
    "lacks a factor": lambda q, k, v: attention(q, k, v, scale=math.log(2) / 8),
    "ignores `scale`": lambda q, k, v, scale=None: attention(q, k, v),
    "one key too few": short_window,
    "repeat_interleave": dealt,
}


@pytest.mark.parametrize("text", SLIPS)
def test_a_slip_in_the_wrapper_is_named(text):
    assert text in slip_of(SLIPS[text])


@pytest.mark.parametrize("kernel", [attention, lambda q, k, v: attention(q, k, v) * 1.2])
def test_no_slip_is_made_up(kernel):
    assert slip_of(kernel) is None


def test_the_report_leads_with_the_slip():
    with pytest.raises(AssertionError, match=r"(?s)LIKELY SLIP: .*top-left.*failures"):
        check(SLIPS["top-left"], probes=["causal"])


class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal=False, scale=None, tile=64):
        ctx.save_for_backward(q, k, v)
        ctx.options = {"causal": causal, "scale": scale}
        return attention(q, k, v, **ctx.options)

    @staticmethod
    def backward(ctx, grad):
        leaves = [t.detach().requires_grad_() for t in ctx.saved_tensors]
        with torch.enable_grad():
            gradients = torch.autograd.grad(attention(*leaves, **ctx.options), leaves, grad)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


class WithSetUp(torch.autograd.Function):
    @staticmethod
    def forward(q, k, v, causal, scale):
        return attention(q, k, v, causal=causal, scale=scale)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:3])
        ctx.options = {"causal": inputs[3], "scale": inputs[4]}

    backward = WithContext.backward


class AsInTheTutorial(WithContext):
    @staticmethod
    def forward(ctx, q, k, v, causal, sm_scale):
        return WithContext.forward(ctx, q, k, v, causal, sm_scale + 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [WithContext, WithSetUp, AsInTheTutorial])
def test_an_autograd_functions_apply_is_a_kernel_with_its_forwards_claims(function):
    rows = list(gate(function.apply, "features").rows())
    assert not problems_with(rows)
    assert any(row.case.causal and "bwd" in row.mode for row in rows if row.verdict)
    assert any(row.case.scale for row in rows if row.verdict)
    assert f"{function.__name__}: PASS" in check(function.apply, probes=["causal"])


KERNEL = """
import os, torch

class Mine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal=False):
        if k.shape[2] == 257 and os.environ.get("CRASHES"):
            os.abort()
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=True
        )
"""
WAIVERS = """
- reason: "top-left <until> v2"
  case: "*x*-causal*"
  probe: [causal, feat*]
- {probe: features, unless: "*causal*", reason: fixed long ago}
- {probe: cache, reason: not run here}
"""
CHECK = "check --kernel k.py:Mine.apply --fwd-no-grad --dtype bf16"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "k.py").write_text(KERNEL)
    (tmp_path / "waivers.yaml").write_text(WAIVERS)
    return tmp_path


@pytest.mark.slow
def test_waivers_pass_the_gate_and_show_in_every_report(folder):
    command = f"{CHECK} --probe features,causal --skip-probe race --waivers waivers.yaml"
    done = cli(f"{command} --fail-fast --save rows.jsonl", folder)
    assert done.code == 0, done.stdout
    reports = [done.stdout]
    for kind in ("table", "markdown", "junit", "html"):
        assert cli(f"report rows.jsonl --format {kind} -o out.txt", folder).code == 0
        reports.append((folder / "out.txt").read_text())
    for report in (" ".join(report.split()) for report in reports):
        assert "top-left" in report
        assert "STALE waiver, which no longer fires" in report
        assert "UNUSED waiver" in report
        assert "left out by --skip-probe: race" in report
    assert "<failure" not in reports[3]
    assert "<until>" not in reports[4]


@pytest.mark.slow
@pytest.mark.integration
def test_a_waiver_hides_nothing_that_it_does_not_match(folder):
    assert cli(f"{CHECK} --probe causal,empty --waivers waivers.yaml", folder).code == 1
    (folder / "crash.yaml").write_text("- {case: '*x257-*', reason: it aborts}")
    done = cli(
        f"{CHECK} --probe causal --waivers crash.yaml", folder, save=True, env={"CRASHES": "1"}
    )
    statuses = [row["status"] for row in done.rows]
    assert (done.code, "ok" in statuses[statuses.index("crash") :]) == (1, True)


@pytest.mark.slow
def test_skipped_probes_are_not_run():
    probes = {
        step.probe for step in gate(attention, skipped_probes=("combinations", "long")).plan.steps
    }
    assert "causal" in probes
    assert not probes & {"combinations", "long"}
    with pytest.raises(UsageError, match="Did you mean 'causal'"):
        gate(attention, skipped_probes=("casual",))


@pytest.mark.parametrize(
    "text",
    [
        "- reason: slow\n  probe: race, long\n",
        'waivers:\r\n- Reason: slow\r\n  Probe: ["race", long]\r\n',
        '\ufeff[{"reason": "slow", "probe": "race,long"}]',
        "reason: slow\nprobe: race,long",
    ],
)
def test_ways_to_write_a_waiver(tmp_path, text):
    (tmp_path / "w").write_bytes(text.encode())
    assert read_waivers(str(tmp_path / "w")) == (Waiver("slow", ("race", "long")),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- probe: race", "line 1, column 3: a waiver needs a reason"),
        ("- {probe: race, reason: ' '}", "reason takes text"),
        ('[{"probe": "race", "reason": null}]', "reason takes text"),
        ("- reason: all", "needs a probe or a case"),
        ("- {probe: rase, reason: x}", "Did you mean"),
        ("- {probe: race, reason: x, cases: y}", "unknown key 'cases'"),
        ("- race", "expected a waiver"),
        ("- reason: x\n  case: *causal", "quote"),
        ("- reason: x\n  case: *-d64-*", "quote"),
    ],
)
def test_a_bad_waiver_says_why(tmp_path, text, message):
    (tmp_path / "w").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_waivers(str(tmp_path / "w"))
