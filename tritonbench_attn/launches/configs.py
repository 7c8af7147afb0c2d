"""Names for an autotuner's configurations, such as `forward:BLOCK=64,num_warps=4,num_stages=3`.

`--config` takes such a name, or a part of one. Importing this needs no triton.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence

from tritonbench_attn.errors import UsageError


def config_name(kernel: str, settings: Mapping[str, object]) -> str:
    shown = (f"{key}={value}" for key, value in settings.items() if (key, value) != ("num_ctas", 1))
    return f"{kernel}:{','.join(shown)}".replace(" ", "")


def kernel_of(name: str) -> str:
    return _parsed(name)[0]


def parse_config(text: str) -> str:
    """Reads a name or a part of one, or raises UsageError."""
    name = "".join(text.split())
    if not re.fullmatch(r"(\w+:)?\w+=[^,].*", name):
        raise UsageError(f"--config takes [KERNEL:]NAME=VALUE,..., not {text!r}")
    return name


def matches(wanted: str, name: str) -> bool:
    (kernel, settings), (own_kernel, own) = _parsed(wanted), _parsed(name)
    return kernel in ("", own_kernel) and settings.items() <= own.items()


def narrowed(names: Sequence[str], wanted: Iterable[str]) -> list[str] | None:
    """Returns the wanted ones of a kernel's names, or None if nothing is asked of that kernel."""
    keys = {key for name in names for key in _parsed(name)[1]}
    own = [
        each
        for each in wanted
        if kernel_of(each) == kernel_of(names[0])
        or (not kernel_of(each) and keys.issuperset(_parsed(each)[1]))
    ]
    if not own:
        return None
    exact = [name for name in names if name in own]
    return exact or [name for name in names if any(matches(each, name) for each in own)]


@functools.cache
def _parsed(name: str) -> tuple[str, dict[str, str]]:
    found = re.match(r"(\w+):", name)
    kernel = found[1] if found else ""
    pairs = re.split(r",(?=\w+=)", name.removeprefix(f"{kernel}:"))
    return kernel, {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
