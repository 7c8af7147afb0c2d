"""A diffusion transformer's layers, as diffusers' own implementation of it runs them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritonbench_attn.errors import UsageError, import_extra, summarize
from tritonbench_attn.families.softmax.mask_fit import Inexpressible
from tritonbench_attn.models.layer import Layer
from tritonbench_attn.models.trace.calls import head_fields
from tritonbench_attn.models.trace.weightless import offline_and_quiet, weightless
from tritonbench_attn.models.types import may_change_attention

# No config.json holds these sizes. They are the defaults of the models' pipelines.
_TEXT_TOKENS = 512
_FLUX_TOKENS = 4096  # a 1024 x 1024 image
_WAN_LATENTS = (21, 60, 104)  # 81 frames of 480 x 832
_WAN_IMAGE_TOKENS = 257  # CLIP's, for image-to-video

Blank = Callable[..., Tensor]


def _flux_inputs(config: Any, blank: Blank) -> dict[str, Tensor]:
    axes = len(config.axes_dims_rope)
    inputs = {
        "hidden_states": blank(1, _FLUX_TOKENS, config.in_channels),
        "encoder_hidden_states": blank(1, _TEXT_TOKENS, config.joint_attention_dim),
        "img_ids": blank(_FLUX_TOKENS, axes),
        "txt_ids": blank(_TEXT_TOKENS, axes),
    }
    if "pooled_projection_dim" in config:
        inputs["pooled_projections"] = blank(1, config.pooled_projection_dim)
    return inputs | ({"guidance": blank(1)} if config.get("guidance_embeds") else {})


def _wan_inputs(config: Any, blank: Blank) -> dict[str, Tensor]:
    inputs = {
        "hidden_states": blank(1, config.in_channels, *_WAN_LATENTS),
        "encoder_hidden_states": blank(1, _TEXT_TOKENS, config.text_dim),
    }
    if config.image_dim:
        images = 2 if config.pos_embed_seq_len else 1  # the first frame and the last
        inputs["encoder_hidden_states_image"] = blank(images, _WAN_IMAGE_TOKENS, config.image_dim)
    return inputs


_INPUTS = {
    "FluxTransformer2DModel": _flux_inputs,
    "Flux2Transformer2DModel": _flux_inputs,
    "WanTransformer3DModel": _wan_inputs,
}


def diffusers_layers(stored: Mapping[str, Any]) -> list[Layer]:
    name = str(stored["_class_name"])[:60]
    if name.endswith("Pipeline"):
        raise UsageError("this describes a pipeline: give its transformer/config.json")
    if name not in _INPUTS:
        raise UsageError(
            f"the inputs of diffusers' {name} are not known, only those of {', '.join(_INPUTS)}. "
            "Give the config of the model's diffusers release, or use `capture` or --shapes"
        )
    with offline_and_quiet():
        diffusers = import_extra("diffusers", "models")
        watch = _Watch()
        try:
            model_class = getattr(diffusers, name)
            fields = _constructor_fields(stored, model_class)
            model: Any = weightless(lambda: model_class(**fields))
            blank = next(model.parameters()).new_empty
            with diffusers.attention_backend("native"), watch:
                model(**_INPUTS[name](model.config, blank), timestep=blank(1))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"diffusers cannot run it: {summarize(error, 300)}") from error
    if not watch.layers:
        raise UsageError("it has no softmax attention")
    return watch.layers


def _constructor_fields(stored: Mapping[str, Any], model_class: Any) -> dict[str, Any]:
    taken = inspect.signature(model_class.__init__).parameters
    for needed in ("num_attention_heads", "attention_head_dim"):
        if type(stored.get(needed)) is not int:
            raise UsageError(f"{needed} is missing, or is not a whole number")
    for key, value in stored.items():
        if value and key not in taken and may_change_attention(key):
            raise UsageError(f"{key} is set, but diffusers ignores it, so its effect is not known")
    return {key: value for key, value in stored.items() if key in taken}


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_attention = func is torch.nn.functional.scaled_dot_product_attention
        return (self._attend if is_attention else func)(*args, **kwargs or {})

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
    ) -> Tensor:
        if attn_mask is not None or options.get("is_causal"):
            raise Inexpressible("its attention has a mask")
        fields = head_fields(query, key, value, options.get("scale")) | {"causal": False}
        queries, keys = query.shape[2], key.shape[2]
        kind, fixed = ("self", None) if keys == queries else ("cross", keys)
        if (layer := Layer(kind, fields, {"seq_len": queries}, keys=fixed)) not in self.layers:
            self.layers.append(layer)
        return query.new_empty(*query.shape[:-1], value.shape[-1])
