"""Repeats a call that tritonbench-attn found a fault in, on the tensors beside this file.

    python repro.py

It exits 1 while the fault is there, 0 once this one call is right, and 2 if it cannot make the
call. It needs torch, safetensors and your kernel. Without a GPU it uses tritonbench-attn's
repairs to Triton's interpreter and its virtual GPU, if that is installed.
"""

import faulthandler
import importlib
import operator
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

# `kernel` is called once for each of `calls`, and the answer to the `judged` one is held to the
# reference. An argument that is a dict describes a stored tensor.
FAULT: dict[str, Any] = {}

NO_KEYS = -1e30  # the reference's log-sum-exp for a row that sees no key
IN_CHILD = "--in-child"
SAME_WAY = "--same-way"  # exit 1 only if it fails as it first did


def prepare_device() -> None:
    """Stands in for a GPU, if the fault was found without one. It must come before torch."""
    has_gpu = Path("/dev/nvidiactl").exists()
    if FAULT["device"] == "cpu" or (FAULT["arch"] and not has_gpu):
        try:
            importlib.import_module("tritonbench_attn").emulate(FAULT["arch"])
        except ImportError:
            os.environ["TRITON_INTERPRET"] = "1"
            FAULT["device"] = "cpu"


def load_kernel() -> Any:
    location, _, name = FAULT["kernel"].rpartition(":")
    sys.path.append(FAULT["folder"])
    if not location.endswith(".py"):
        return operator.attrgetter(name)(importlib.import_module(location))
    file = Path(location)
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path += [str(file.parent), str(root)]
    if root != file.parent:  # it is part of a package
        dotted = ".".join(file.relative_to(root).with_suffix("").parts)
        return operator.attrgetter(name)(importlib.import_module(dotted))
    module = sys.modules["kernel_under_test"] = type(sys)("kernel_under_test")
    module.__file__ = location
    exec(compile(file.read_bytes(), location, "exec"), vars(module))
    return operator.attrgetter(name)(module)


def take_failing_configs() -> None:
    """Has Triton's autotuners take the configurations that failed, and time none."""
    from triton.runtime.autotuner import Autotuner

    def is_wanted(kernel: str, config: Any) -> bool:
        settings = {f"{key}={value}".replace(" ", "") for key, value in config.all_kwargs().items()}
        names = (name.partition(":") for name in FAULT["configs"])
        return any(owner == kernel and settings >= set(own.split(",")) for owner, _, own in names)

    def run(tuner: Any, *args: Any, **keywords: Any) -> Any:
        wanted = [each for each in tuner.configs if is_wanted(tuner.base_fn.__name__, each)]
        tuner.configs = (wanted or tuner.configs)[:1]
        return tune(tuner, *args, **keywords)

    tune, Autotuner.run = Autotuner.run, run


class Inputs:
    """Rebuilds stored tensors with their strides, and in the same memory where they shared it."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored
        self._memory: dict[tuple[int, Any], Any] = {}

    def arguments(self, call: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [self.value(each) for each in call["args"]]
        k, v = call["args"][1:3]
        if k["storage"] == v["storage"] and k["is_leaf"] and not v["is_leaf"]:
            args[2] = args[1][..., : args[2].shape[-1]]  # so that k gets v's gradient too
        return args, {name: self.value(each) for name, each in call["keywords"].items()}

    def value(self, described: Any) -> Any:
        if not isinstance(described, dict):
            return described
        values, stride = self.stored[described["tensor"]], described["stride"]
        size = described["offset"] + 1
        size += sum(max(0, n - 1) * step for n, step in zip(values.shape, stride, strict=True))
        key = described["storage"], values.dtype
        if key not in self._memory or len(self._memory[key]) < size:
            self._memory[key] = values.new_empty(size, device=FAULT["device"])
            if values.is_floating_point() and size < 2**28:
                self._memory[key].fill_(float("nan"))  # in the gaps between its elements
        tensor = self._memory[key].as_strided(values.shape, stride, described["offset"])
        once = tuple(slice(None) if step else slice(1) for step in stride)
        tensor.data[once] = values[once].to(tensor.device)
        return tensor.detach().requires_grad_(described["requires_grad"])


def call_kernel(kernel: Any, inputs: Inputs) -> tuple[dict[str, Any], list[str]]:
    """Makes the calls. Returns the judged one's answer, and the inputs that it changed."""
    import torch

    for index, call in enumerate(FAULT["calls"]):
        args, keywords = inputs.arguments(call)
        tensors = dict(zip("qkv", args, strict=False)) | keywords
        tensors = {name: each for name, each in tensors.items() if torch.is_tensor(each)}
        before = {name: each.detach().clone() for name, each in tensors.items()}
        # In this mode torch fills new tensors with NaN, so that unwritten elements show.
        torch.set_deterministic_debug_mode("warn" if FAULT["device"] == "cpu" else "default")
        with torch.set_grad_enabled(call["is_grad_enabled"]):
            returned = kernel(*args, **keywords)
            returned = returned(*args) if FAULT["prepares"] else returned
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if index == FAULT["judged"]:
            answer = dict(zip(FAULT["results"], results, strict=False))
            answer |= {name: tensors[keyword] for name, keyword in FAULT["in_place"].items()}
            answer |= gradients(call, results, tensors, inputs)
            kept = [name for name in before if name not in FAULT["in_place"].values()]
            changed = [name for name in kept if not same_values(before[name], tensors[name])]
        torch.set_deterministic_debug_mode("default")
    return answer, changed


def gradients(
    call: dict[str, Any], results: list[Any], tensors: dict[str, Any], inputs: Inputs
) -> dict[str, Any]:
    import torch

    given = {index: inputs.value(each) for index, each in call["gradients"].items()}
    if FAULT["backward"] and FAULT["shows_as"] != "wrong answer":  # it may not have got so far
        given.setdefault(0, torch.ones_like(results[0]))
    leaves = {name: each for name, each in tensors.items() if each.requires_grad and each.is_leaf}
    if not (given and leaves):
        return {}
    found = torch.autograd.grad(
        [results[index] for index in given],
        list(leaves.values()),
        list(given.values()),
        materialize_grads=True,
    )
    return {f"d{name}": gradient for name, gradient in zip(leaves, found, strict=True)}


def same_values(first: Any, second: Any) -> bool:
    return bool((first.double().nan_to_num() == second.double().nan_to_num()).all())


def compare(name: str, found: Any, stored: dict[str, Any]) -> str | None:
    """Says how a tensor strays from the reference by more than rounding can, if it does."""
    import torch

    reference, rows = stored[f"reference.{name}"], stored[f"rows.{name}"]
    if found is None or found.numel() != reference.numel():
        return f"{name} is missing, or has the wrong shape"
    found, expected = found.detach().cpu().double().flatten()[rows], reference.flatten()[rows]
    if name == "lse":  # either infinity may mark a row that sees no key
        found[found.isinf() & (expected == NO_KEYS)] = NO_KEYS
        found = found.clamp(min=NO_KEYS)
    errors = (found - expected).norm(dim=1).nan_to_num(float("inf"), float("inf"))
    wrong = errors > stored[f"row_limits.{name}"]
    if not wrong.any() and errors.norm() <= FAULT["limits"][name]:
        return None
    worst = (found - expected).abs().nan_to_num(float("inf")).argmax()
    place = torch.unravel_index(rows.flatten()[worst], reference.shape)
    return (
        f"{name} is over budget, in {int(wrong.sum())} of {len(wrong)} rows or as a whole: "
        f"{name}{[int(index) for index in place]} is {found.flatten()[worst]:.5g}, "
        f"where the reference has {expected.flatten()[worst]:.5g}"
    )


def check() -> int:
    try:
        prepare_device()
        from safetensors.torch import load_file

        stored = load_file(Path(__file__).with_name("tensors.safetensors"))
        kernel = load_kernel()
        if FAULT["configs"]:
            take_failing_configs()
    except Exception:
        traceback.print_exc()
        return 2
    if FAULT["shows_as"] == "timeout":
        faulthandler.dump_traceback_later(FAULT["timeout"], exit=True)  # with status 1
    try:
        answer, changed = call_kernel(kernel, Inputs(stored))
    except Exception:
        traceback.print_exc()
        return 2 if SAME_WAY in sys.argv and FAULT["shows_as"] != "error" else 1
    faults = [f"the kernel changed its input {name}" for name in changed]
    faults += filter(None, (compare(name, answer.get(name), stored) for name in FAULT["limits"]))
    print(*faults or ["This call no longer fails. Run the gate again."], sep="\n")
    return 1 if faults else 0


def main() -> int:
    if FAULT["shows_as"] != "crash" or IN_CHILD in sys.argv:
        return check()
    status = subprocess.call([sys.executable, "-X", "faulthandler", *sys.argv, IN_CHILD])
    return status if status in (0, 2) else 1


if __name__ == "__main__":
    sys.exit(main())
