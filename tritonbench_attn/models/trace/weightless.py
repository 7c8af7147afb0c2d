"""Models whose weights have shapes but no values, so that any size runs in moments.

The weights are fake tensors that claim to be on the CPU. All that is computed from them is fake
too, but positions, lengths and masks stay real, and a model can branch on those as it always does.
"""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from tritonbench_attn.errors import UsageError, import_extra

_MAX_MODULES = 200_000


def weightless(build: Callable[[], nn.Module]) -> nn.Module:
    count = itertools.count()

    def limit(*_: object) -> None:
        if next(count) > _MAX_MODULES:
            raise UsageError(f"it has over {_MAX_MODULES:,} modules")

    with nn.modules.module.register_module_module_registration_hook(limit), torch.device("meta"):
        model = build()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in model.modules():
        stores: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
        for held in stores:
            for name, value in held.items():
                if isinstance(value, Tensor) and value.is_meta:
                    held[name] = FakeTensor(mode, value.detach(), torch.device("cpu"))
    return model.eval()


def has_values(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor)


@contextlib.contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Keeps a config from downloading a backbone, and silences the libraries' advice."""
    constants = import_extra("huggingface_hub.constants", "models")
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            mock.patch.object(constants, "HF_HUB_OFFLINE", True),
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        logging.disable(disabled)
