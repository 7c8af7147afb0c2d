"""The worker's side of --dump: it repeats a failure, and writes what the kernel got and gave."""

import ast
import dataclasses
import importlib.resources
import inspect
import math
import pprint
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from tritonbench_attn.backends.inputs import QKV, same_bits
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.attempts import Attempter, Result
from tritonbench_attn.gate.dump.folders import SCRIPT, TENSORS
from tritonbench_attn.gate.dump.recorder import Call, Recorder, Snapshot
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.results.row import Row
from tritonbench_attn.user_code.loading import FILE_MODULE_PREFIX, absolute

_PLACEHOLDER = "FAULT: dict[str, Any] = {}"  # the line of repro.py that is filled in


def write_dump(attempter: Attempter, row: Row, spec: str | None, folder: Path) -> None:
    """Writes the tensors of a row's smallest case, and a script unless none can make its call."""
    case = family_of(row.case).read_case(row.smallest["case"]) if row.smallest else row.case
    launches = interpreter.launch_count()
    recorder, result = _repeat(attempter, row, case)
    if case.dtype == "bf16" and interpreter.launch_count() > launches and row.status == "ok":
        # Triton's own interpreter gets bf16 wrong, and the script may have no other.
        in_fp16 = _repeat(attempter, row, case.in_dtype("fp16"))
        if in_fp16[1].examination.verdict == "fail" and in_fp16[1].examination.error is None:
            recorder, result = in_fp16
    if not recorder.calls:
        return

    contents = _Contents(attempter, row, recorder, result)
    save_file(contents.tensors, folder / TENSORS)
    if not contents.is_one_call:
        return
    fault = contents.fault | {"kernel": spec or _spec_of(recorder.function)}
    text = pprint.pformat(fault, width=100, sort_dicts=False)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):  # it was given a function, such as a score_mod
        return
    template = importlib.resources.files(__package__).joinpath(SCRIPT).read_text("utf-8")
    script = template.replace(_PLACEHOLDER, _PLACEHOLDER.replace("{}", text))
    (folder / SCRIPT).write_text(script, "utf-8")


def _repeat(attempter: Attempter, row: Row, case: BaseCase) -> tuple[Recorder, Result]:
    recorder = Recorder(attempter.kernel.backend, makes_calls=row.status in ("ok", "error"))
    recording = dataclasses.replace(attempter, backend=recorder.backend)
    return recorder, recording.attempt(case, Mode(row.mode))


def _spec_of(function: Any) -> str:
    """Returns where a registered function can be imported from."""
    function = inspect.unwrap(function)
    module, name = function.__module__, getattr(function, "__qualname__", "")
    if module == "__main__" or module.startswith(FILE_MODULE_PREFIX):
        return absolute(f"{getattr(sys.modules[module], '__file__', module)}:{name}")
    return f"{module}:{name}"


class _Contents:
    """The two files' contents. repro.py describes `fault`, and the manual the `tensors`."""

    def __init__(self, attempter: Attempter, row: Row, recorder: Recorder, result: Result) -> None:
        self._backend, self._config = attempter.kernel.backend, attempter.config
        self._results = family_of(self._backend).results
        self.tensors: dict[str, Tensor] = {}
        calls = list(recorder.calls)
        seen = result.judge.latest if result.examination.error is None else None
        judged = self._index_of_call(calls, seen.inputs.tensors["q"]) if seen else len(calls) - 1
        # A trial may join the answers of several calls, which a script does not do.
        q = calls[judged].args[0].values
        self.is_one_call = not seen or q.numel() == seen.inputs.tensors["q"].numel()
        is_repeated = row.status in ("ok", "error") and result.examination.verdict == "fail"
        self.fault: dict[str, Any] = {
            "found": result.examination.summary if is_repeated else row.summary,
            "shows_as": "wrong answer" if row.status == "ok" else row.status,
            "folder": str(Path.cwd()),
            "prepares": recorder.prepares,
            "results": list(self._results),
            "device": attempter.kernel.device.type,
            "arch": self._config.arch,
            "configs": row.autotuned,
            "timeout": self._config.timeout,
            "backward": Mode(row.mode).has_backward,
            "calls": [
                self._described(call, "" if index == judged else f"call{index}.")
                for index, call in enumerate(calls)
            ],
            "judged": judged,
            "in_place": dict(seen.inputs.in_place) if seen else {},
            "limits": self._add_answer(result, calls[judged]) if seen else {},
        }

    def _index_of_call(self, calls: Sequence[Call], q: Tensor) -> int:
        """Finds the call that gave the judged answer. A trial may make others after it."""
        wanted = self._in_its_layout(q).cpu().flatten()
        for index in reversed(range(len(calls))):
            if same_bits(calls[index].args[0].values.flatten(), wanted):
                return index
        return len(calls) - 1

    def _in_its_layout(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if self._backend.layout == "bshd" else tensor

    def _described(self, call: Call, prefix: str) -> dict[str, Any]:
        names = [*QKV, *(f"argument{index}" for index in range(len(QKV), len(call.args)))]
        gradients = {
            index: self._value(f"{prefix}grad_{self._results[index]}", gradient)
            for index, gradient in call.gradients.items()
            if index < len(self._results)
        }
        return {
            "args": [self._value(prefix + n, v) for n, v in zip(names, call.args, strict=True)],
            "keywords": {n: self._value(prefix + n, v) for n, v in call.keywords.items()},
            "is_grad_enabled": call.is_grad_enabled,
            "gradients": gradients,
        }

    def _value(self, name: str, value: Any) -> Any:
        if not isinstance(value, Snapshot):
            return value
        self.tensors[name] = value.values
        return {
            "tensor": name,
            "stride": value.stride,
            "offset": value.offset,
            "storage": value.address,
            "requires_grad": value.requires_grad,
            "is_leaf": value.is_leaf,
        }

    def _add_answer(self, result: Result, call: Call) -> dict[str, float]:
        """Adds the answer and the reference. Returns the limit of each tensor's whole error."""
        seen, examiner = result.judge.latest, result.judge.latest_examiner()
        assert seen is not None and examiner is not None
        self._by_token = {"out", *(f"d{name}" for name in seen.inputs.by_token)}
        given = {*QKV, *call.keywords}
        answer = {
            name: tensor
            for name, tensor in seen.answer.items()
            if name in (*self._results, *seen.inputs.in_place) or name.removeprefix("d") in given
        }
        for name, tensor in answer.items():
            self.tensors[f"answer.{name}"] = self._as_returned(name, tensor)
        if seen.inputs.case.is_random and not seen.is_exact:  # no stored tensor is its reference
            return {}
        wholes = {}
        lossy, strict = self._backend.lossy, self._config.strict
        for name, limits in examiner.limits(answer, lossy, strict=strict).items():
            reference = torch.full_like(answer[name], math.nan, dtype=torch.float64).contiguous()
            reference.view(-1)[limits.places] = limits.expected
            self.tensors[f"reference.{name}"] = self._as_returned(name, reference)
            self.tensors[f"rows.{name}"] = self._places(name, answer[name])[limits.places.cpu()]
            self.tensors[f"row_limits.{name}"] = limits.rows.cpu().contiguous()
            wholes[name] = limits.whole
        return wholes

    def _as_returned(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._by_token:
            tensor = self._in_its_layout(tensor)
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def _places(self, name: str, like: Tensor) -> Tensor:
        """Returns, for each element of a flattened answer, its index in the kernel's own layout."""
        numbered = torch.arange(like.numel(), device="cpu").view(like.shape)
        return self._as_returned(name, numbered).flatten().argsort()
