"""Inputs that a transformers model may accept, judged by its forward's parameters."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tritonbench_attn.models.trace.watcher import uses_interface

# Some models attend densely to a short input and sparsely to a long one, so the text is long.
_TOKENS = 4099
_FEW_TOKENS = 37
_GRID = 48  # patches on a side of an image, which most sizes of window divide
_FRAMES = 3000
_SAMPLES = 480_000


@dataclass(frozen=True)
class Input:
    modality: str  # text, vision or audio
    tensors: dict[str, Any]
    is_own_size: bool = False  # the config, and not we, chose its size


def parameters_of(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def positions_of(config: Any) -> int | None:
    positions = _field(config, "max_position_embeddings", "max_target_positions")
    return positions if type(positions) is int and positions > 0 else None


def token_ids(model: Any, spare: int) -> Tensor:
    """Makes a text that leaves `spare` positions unused, as some models skip their first few."""
    most = _FEW_TOKENS if _is_slow_on_long_text(model.get_decoder()) else _TOKENS
    positions = positions_of(model.config.get_text_config()) or most
    return torch.full((1, max(min(positions, most) - spare, 2)), 7)


def _is_slow_on_long_text(model: Any) -> bool:
    """Whether it loops over tokens, as recurrent layers do, or over pairs, as T5's bias does."""
    return (
        any(isinstance(part, nn.Conv1d) and part.groups > 1 for part in model.modules())
        or not any(map(uses_interface, model.modules()))
        or hasattr(getattr(model, "config", None), "relative_attention_num_buckets")
    )


def inputs_for(model: Any) -> Iterator[Input]:
    names = parameters_of(model)
    if "input_ids" in names:
        yield Input("text", {"input_ids": token_ids(model, spare=4)})
    elif {"pixel_values", "pixel_values_videos", "grid_thw"} & {*names}:
        yield from _images(model, names)
    elif "input_values" in names:
        yield Input("audio", {"input_values": _blank(model, 1, _SAMPLES)})
    elif "input_features" in names:
        yield from _spectrograms(model)


def _blank(model: Any, *shape: int) -> Tensor:
    blank: Tensor = next(model.parameters()).new_empty(shape, dtype=torch.float32)
    return blank


def _field(config: Any, *spellings: str) -> Any:
    return next((value for name in spellings if (value := getattr(config, name, None))), None)


def _pair(size: Any) -> tuple[int, ...]:
    return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)


def _images(model: Any, names: list[str]) -> Iterator[Input]:
    config = getattr(model.config, "encoder", model.config)
    channels = _field(config, "num_channels", "in_channels") or 3
    patch = _pair(_field(config, "patch_size") or 16)
    pixels, patches = channels * patch[0] * patch[1], _GRID**2

    def image(*shape: int, is_own_size: bool = False, **more: Tensor) -> Input:
        return Input("vision", {names[0]: _blank(model, *shape), **more}, is_own_size)

    if grid := next((name for name in names if name.endswith("grid_thw")), None):
        one_frame = {grid: torch.tensor([[1, _GRID, _GRID]])}
        frames = _field(config, "temporal_patch_size") or 1
        for shape in ((patches, frames * pixels), (patches, channels, *patch)):
            yield Input("vision", {names[0]: _blank(model, *shape), **one_frame})
    elif "pixel_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(_GRID), torch.arange(_GRID))
        yield image(1, patches, pixels, pixel_position_ids=places[None])
    elif "spatial_shapes" in names:
        yield image(
            *(1, patches, pixels),
            spatial_shapes=torch.tensor([[_GRID, _GRID]]),
            pixel_attention_mask=torch.ones(1, patches),
        )
    elif "image_sizes" in names:  # Pixtral's image_size is only the largest
        sides = [side * _GRID for side in patch]
        yield image(1, channels, *sides, image_sizes=torch.tensor([sides]))
    elif size := _field(config, "image_size", "crop_size"):
        if frames := _field(config, "num_frames", "frames_per_clip"):
            yield image(1, frames, channels, *_pair(size), is_own_size=True)
        yield image(1, channels, *_pair(size), is_own_size=True)


def _spectrograms(model: Any) -> Iterator[Input]:
    if not (bins := _field(model.config, "num_mel_bins", "input_feat_per_channel")):
        return
    if positions := _field(model.config, "max_source_positions"):
        # Whisper's encoder takes this length and no other, which a shorter one finds out.
        for frames in (positions, 2 * positions):
            features = _blank(model, 1, bins, frames)
            yield Input("audio", {"input_features": features}, is_own_size=frames > positions)
    for shape in ((bins, _FRAMES), (_FRAMES, bins)):
        yield Input("audio", {"input_features": _blank(model, 1, *shape)})
