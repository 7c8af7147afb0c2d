"""The capture file. It is a stored format (docs/reference/results.md), so only ever add to it."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.errors import UsageError, at, summarize
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import tensor_shapes
from tritonbench_attn.parsing.documents import parse_json, user_path
from tritonbench_attn.problem import Source
from tritonbench_attn.workloads.expand import check_case_count, stored_case

FORMAT, VERSION = "tritonbench-attn-capture", "1"


@dataclass(frozen=True)
class Call:
    case: Case
    tensors: dict[str, Tensor]  # the inputs, by their names in the calling convention
    out: Tensor | None = None  # what the caller itself computed


def check_destination(path: Path, *, overwrite: bool) -> None:
    """Refuses now what `write_capture` would refuse after the model has run."""
    if os.path.lexists(path) and not (overwrite and path.is_file()):
        hint = ": choose another name, or overwrite it (--force, overwrite=True)"
        raise UsageError(f"{path} exists{hint if path.is_file() else ' and is not a file'}")
    with _partial_file(path):
        pass


def write_capture(
    path: Path, calls: list[Call], refused: list[str], *, overwrite: bool = False
) -> None:
    """Writes a capture, which appears whole or not at all."""
    tensors: dict[str, Tensor] = {}
    index = []
    for number, call in enumerate(calls):
        stored = call.tensors | ({} if call.out is None else {"out": call.out})
        tensors |= {f"{number}.{name}": tensor for name, tensor in stored.items()}
        index.append({"case": call.case.to_dict(), "digest": _digest(call.tensors)})
    metadata = {"format": FORMAT, "version": VERSION}
    metadata |= {"calls": json.dumps(index), "refused": json.dumps(refused)}
    with _partial_file(path) as partial:
        mode = partial.stat().st_mode
        save_file(tensors, partial, metadata)
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        if os.path.lexists(path) and not overwrite:
            spare = path.with_name(f"{path.stem}-{secrets.token_hex(3)}{path.suffix}")
            partial.replace(spare)
            raise UsageError(f"{path} has appeared meanwhile, so the capture is in {spare}")
        partial.replace(path)


def captured_cases(spec: str, dtypes: tuple[str, ...] = ()) -> list[Case]:
    """Reads the cases of `FILE`, or the one of `FILE:CALL`, and verifies their tensors."""
    file, _, call = spec.rpartition(":")
    if os.path.exists(spec) or not (file and call.isdecimal()):
        file, call = spec, ""
    path = user_path(file)
    with at(file):
        if not path.is_file():
            raise UsageError("no such file")
        try:
            with safe_open(path, "pt") as opened:
                index = _index(opened.metadata() or {})
                if call and int(call) >= len(index):
                    raise UsageError(f"it has calls 0 to {len(index) - 1}, and no call {call}")
                numbers = [int(call)] if call else range(len(index))
                return [_case(opened, path, n, index[n], dtypes) for n in numbers]
        except (OSError, SafetensorError) as error:
            raise UsageError(f"not a readable safetensors file: {summarize(error)}") from error


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write {path}: {summarize(error)}") from error


def _index(metadata: Mapping[str, str]) -> list[Any]:
    if metadata.get("format") != FORMAT:
        raise UsageError("it is not a capture: make one with `tritonbench-attn capture`")
    if (version := metadata.get("version", "")) != VERSION:
        raise UsageError(f"its format is version {version[:20]!r}: it needs a later release")
    index = parse_json(metadata.get("calls", "[]"))
    if not (index and isinstance(index, list) and all(isinstance(call, dict) for call in index)):
        raise UsageError("it lists no calls")
    check_case_count(len(index))
    return index


def _case(opened: Any, path: Path, number: int, entry: Any, dtypes: tuple[str, ...]) -> Case:
    with at(f"call {number}"):
        case = stored_case(entry.get("case"))
        if not isinstance(case, Case):
            raise UsageError("a capture holds only softmax attention")
        if case.mask_mod or case.score_mod or case.capture:
            raise UsageError("a capture holds tensors only, and names no code or other file")
        shapes = tensor_shapes(case) | ({"alibi_slopes": (case.n_heads,)} if case.alibi else {})
        del shapes["grad_out"]
        tensors = {name: opened.get_tensor(f"{number}.{name}") for name in shapes}
        if any(tensors[name].shape != shape for name, shape in shapes.items()):
            raise UsageError(f"its tensors do not fit its case, {case.id}")
        if (digest := _digest(tensors)) != entry.get("digest"):
            raise UsageError("its tensors are damaged: they do not match their digest")
        if "fp16" in dtypes:
            _check_fp16_range(tensors)
    return replace(case, capture=Source(f"{path}:{number}", digest))


def _check_fp16_range(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if (largest := float(tensor.abs().max())) > torch.finfo(TORCH_DTYPES["fp16"]).max:
            raise UsageError(f"{name} reaches {largest:.3g}, which overflows fp16: use bf16")


def _digest(tensors: Mapping[str, Tensor]) -> str:
    """Digests every name, dtype, shape and byte. The result is part of the case's id."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]
