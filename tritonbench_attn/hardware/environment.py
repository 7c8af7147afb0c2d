"""The record of where a run happened."""

import contextlib
import importlib.metadata
import os
import platform
from pathlib import Path

import torch

from tritonbench_attn import __version__
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.errors import UsageError
from tritonbench_attn.git_command import git
from tritonbench_attn.hardware import nvml
from tritonbench_attn.results.records import Environment, UsedDefaults
from tritonbench_attn.user_code.links import as_typed

_LIBRARIES = (
    *("triton", "numpy", "xformers", "flash-attn"),
    *("flash-attn-3", "flash-attn-4", "flashinfer-python"),
    *("vllm", "sglang", "flash-mla", "sgl-flash-mla", "fla-core", "mamba-ssm"),
)


def describe_environment(device: torch.device, defaults: UsedDefaults | None = None) -> Environment:
    status = _git("status", "--porcelain", "--untracked-files=no")
    environment: Environment = {
        "device": str(device),
        "device_type": device.type,
        "device_name": device_name(device),
        "virtual": virtual_gpu.architecture(),
        "driver": nvml.driver_version(device),
        "exclusive": nvml.is_exclusive(device),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu_threads": torch.get_num_threads(),
        "versions": _versions(device),
        "git_commit": _git("rev-parse", "HEAD"),
        "git_subject": _git("log", "-1", "--no-show-signature", "--format=%s"),
        "git_dirty": None if status is None else bool(status),
        "roots": _roots(),
        "clocks": nvml.read_clocks(device),
    }
    if defaults:
        environment["defaults"] = defaults
    return environment


def _roots() -> list[str]:
    """Returns the top of the repository, or else the current folder, with and without links."""
    real = Path(_git("rev-parse", "--show-toplevel") or ".").resolve()
    typed = Path(os.path.normpath(as_typed(os.path.relpath(real))))
    return list(dict.fromkeys(str(root) for root in (real, typed) if root.resolve() == real))


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _versions(device: torch.device) -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "tritonbench-attn": __version__,
        "torch": str(torch.__version__),
    }
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    if device.type == "cuda" and not virtual_gpu.is_virtual(device):
        runtimes = {
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
            "cudnn": torch.backends.cudnn.version(),
        }
        versions |= {name: str(version) for name, version in runtimes.items() if version}
    return versions


def _git(*arguments: str) -> str | None:
    """Runs git in the current folder, whose repository is where the user's kernel lives."""
    try:
        return git(Path.cwd(), *arguments)
    except UsageError:  # there is no git, or no repository
        return None
