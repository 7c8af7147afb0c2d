"""`capture`: record a model's attention calls, and keep those that the reference reproduces."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tritonbench_attn.errors import RunError, UsageError, summarize
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.verify.finding import Finding
from tritonbench_attn.workloads.capture_file import Call, check_destination, write_capture
from tritonbench_attn.workloads.capturing import Captured
from tritonbench_attn.workloads.capturing.hugging_face import load_model, record_model, token_ids
from tritonbench_attn.workloads.capturing.recorder import Recorder
from tritonbench_attn.workloads.capturing.sdpa import check_not_empty

if TYPE_CHECKING:
    from tritonbench_attn.capture_request import CaptureRequest


def capture_model(request: "CaptureRequest", device: torch.device) -> Captured:
    """Runs the model on the text, and writes its attention calls to the file."""
    path = Path(request.output)
    check_destination(path, overwrite=request.overwrite)
    model = load_model(request.model, request.dtype, device)
    ids = token_ids(request.model, model, request.text, request.seq_len, request.decode_steps)
    try:
        recorder = record_model(model, ids, request.decode_steps)
    except UsageError:
        raise
    except Exception as error:
        raise RunError(f"{request.model} failed on the text: {summarize(error)}") from error
    errors = keep_reproduced(recorder)
    check_not_empty(recorder)
    write_capture(path, recorder.calls, recorder.refused, overwrite=request.overwrite)
    return Captured([call.case for call in recorder.calls], errors, recorder.refused)


def keep_reproduced(recorder: Recorder) -> list[float | None]:
    """Drops each call whose output the reference disputes: the model did more than was recorded.

    Returns the relative error of each that is kept.
    """
    calls, errors = recorder.calls, []
    recorder.calls = []
    for call in calls:
        finding = _judge(call)
        if finding.verdict == "fail":
            cause = f"the model's output is not what its arguments say ({finding.summary})"
            recorder.refused.append(f"{call.case.label}: {cause}")
        else:
            recorder.calls.append(call)
            errors.append(finding.relative_error)
    return errors


def _judge(call: Call) -> Finding:
    assert call.out is not None
    inputs = Inputs(call.case, call.tensors, torch.zeros_like(call.out))
    (finding,) = Oracle(inputs, backward=False).judge({"out": call.out})
    return finding
