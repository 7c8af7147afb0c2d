"""Records what each module of a transformers model asks of attention and of the mask builders."""

import contextlib
import functools
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.mask_fit import Inexpressible
from tritonbench_attn.models.trace.calls import Call, read_call
from tritonbench_attn.models.trace.linear import Scan, watching_scans
from tritonbench_attn.models.trace.masks import mask_fields
from tritonbench_attn.models.trace.weightless import has_values

IMPLEMENTATION = "tritonbench_attn_trace"
_CACHES = ("cache", "past_key_values", "cache_params")
_OWN_CODE = "it computes attention by code of its own"


class Trace(TorchFunctionMode):
    """One forward pass. As a mode, it sees the softmaxes that bypass the attention interface."""

    def __init__(self, model: nn.Module, *, is_image: bool = False) -> None:
        super().__init__()
        self.calls: dict[nn.Module, list[Call]] = defaultdict(list)
        self.scans: dict[nn.Module, list[Scan]] = defaultdict(list)
        self.unreadable: dict[nn.Module, str] = {}
        self.runs: Counter[nn.Module] = Counter()
        self._model, self._is_image = model, is_image
        self._running: list[tuple[nn.Module, Any]] = []  # each with its cache
        self._masks: list[tuple[Tensor, Callable[[], dict[str, Any]]]] = []

    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> None:
        try:
            with self._watching():
                forward(**inputs)
        except UsageError:
            raise
        except Exception:
            # What follows the last layer, such as pooling, may need values. It has no attention.
            if self.unreached() or not (self.calls or self.unreadable):
                raise

    def unreached(self) -> list[nn.Module]:
        return [
            module
            for module in self._model.modules()
            if is_attention(module) and not any(map(self._attended, module.modules()))
            if module not in self.runs or _has_softmax(module)
        ]

    def other_mixers(self) -> list[nn.Module]:
        """Returns the innermost modules that mix tokens or keep a cache in no way that is known."""
        return [
            module
            for module in self.runs
            if module not in self.scans
            if _is_mixer(module) and not isinstance(module, transformers.GradientCheckpointingLayer)
            if not any(map(self._attended, module.modules())) and not _has_softmax(module)
            if not any(_is_mixer(inner) for inner in module.modules() if inner is not module)
        ]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
            self.unreadable[self._running[-1][0]] = _OWN_CODE
        elif name in ("softmax", "logsumexp") and args and args[0].ndim > 2:
            module = next(m for m, _ in reversed(self._running) if not isinstance(m, nn.Softmax))
            # A router's softmax has fewer axes than [B, H, Sq, Sk], or a short last one.
            if is_attention(module) or (args[0].ndim > 3 and args[0].shape[-1] >= 32):
                self.unreadable[module] = _OWN_CODE
        return func(*args, **kwargs or {})

    def _attended(self, module: nn.Module) -> bool:
        return module in self.calls or module in self.unreadable

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            caches = (x for x in (*args, *kwargs.values()) if isinstance(x, transformers.Cache))
            self._running.append((module, next(caches, None)))
            self.runs[module] += 1

        def leave(*_: object) -> None:
            self._running.pop()

        def record(scan: Scan) -> None:
            self.scans[self._running[-1][0]].append(scan)

        self.register()
        self._running = [(self._model, None)]
        with contextlib.ExitStack() as hooks, watching_scans(self._model, record), self:
            for module in self._model.modules():
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def register(self) -> None:
        transformers.AttentionInterface.register(IMPLEMENTATION, self._attend)
        transformers.AttentionMaskInterface.register(IMPLEMENTATION, self._build_mask)

    def _build_mask(
        self,
        batch_size: int,
        q_length: int,
        kv_length: int,
        mask_function: Callable[..., Any],
        use_vmap: bool = False,
        local_size: int | None = None,
        **_: Any,
    ) -> Tensor:
        """Returns a stand-in with no values, by which `_attend` finds the function again."""

        def row(position: int, keys: int) -> Tensor:
            mask: Tensor = transformers.masking_utils.sdpa_mask(
                batch_size=1,
                q_length=1,
                kv_length=keys,
                q_offset=position,
                mask_function=mask_function,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
            )
            return mask

        weight = next(self._model.parameters())
        mask = weight.new_empty(batch_size, 1, q_length, kv_length, dtype=torch.float32)
        self._masks.append((mask, functools.cache(lambda: mask_fields(row, kv_length, local_size))))
        return mask

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        options = {name: option for name, option in options.items() if option is not None}
        try:
            # With indices, the mask only restates them.
            mask = None if "indices" in options else self._mask_fields(attention_mask)
            call = read_call(module, (query, key, value), mask, options, self._cached(module))
            self.calls[module].append(call)
        except Inexpressible as error:
            self.unreadable[module] = str(error)
        out = query.new_empty(*query.shape[:-1], value.shape[-1])
        return out.transpose(1, 2).contiguous(), None

    def _mask_fields(self, mask: Tensor | None) -> dict[str, Any] | None:
        if mask is None:
            return None
        for built, fields in self._masks:
            if _is_whole_view(mask, built) and not mask._version:  # which counts changes in place
                return fields()
        if self._is_image and has_values(mask):
            hides = ~mask if mask.dtype == torch.bool else mask
            if not hides.any():
                return None
        raise Inexpressible("it builds or changes its mask by code of its own")

    def _cached(self, module: nn.Module) -> tuple[Tensor, Tensor] | None:
        layers = dict(enumerate(getattr(self._running[-1][1], "layers", ())))
        layer = layers.get(getattr(module, "layer_idx", -1))
        keys = getattr(layer, "keys", None)
        return (keys, layer.values) if layer and keys is not None and keys.ndim == 4 else None


def _is_whole_view(view: Tensor, whole: Tensor) -> bool:
    """Whether a mask is the one that was built, or a slice of all of it, as Gemma 4 makes."""
    is_alike = view.shape == whole.shape and view.stride() == whole.stride()
    return view is whole or (view._base is whole and is_alike)


def is_attention(module: nn.Module) -> bool:
    """Whether it may be attention of any kind, by its class."""
    name = type(module).__name__
    return uses_interface(module) or bool(re.search(r"(Attention|Attn)\d*$", name))


def uses_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _has_softmax(module: nn.Module) -> bool:
    methods = filter(inspect.isfunction, vars(type(module)).values())
    names = {name for method in methods for name in inspect.unwrap(method).__code__.co_names}
    return uses_interface(module) or bool(names & {"softmax", "Softmax"})


def _is_mixer(module: nn.Module) -> bool:
    code = inspect.unwrap(type(module).forward).__code__
    takes_cache = any(name in _CACHES for name in code.co_varnames[: code.co_argcount])
    return takes_cache or is_attention(module)
