"""Runs a Hugging Face model on some text, and records its attention calls."""

import contextlib
import inspect
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.errors import UsageError, import_extra, summarize
from tritonbench_attn.models.source import is_hub_id
from tritonbench_attn.workloads.capturing.recorder import Recorder
from tritonbench_attn.workloads.capturing.sdpa import watching_sdpa

_IMPLEMENTATION = "tritonbench_attn_recorder"
_DEFAULT_TOKENS = 128
_DEFAULT_TEXT = (
    "The night ferry left the harbour at ten, an hour late, with two lorries, a piano and eleven "
    "passengers on board. The captain had made the crossing four thousand times and still wrote "
    "down the wind, the tide and the depth under the keel every quarter of an hour. When a "
    "student asked her why she bothered, she said that the sea had never once been the same, and "
    "that the only numbers she trusted were the ones she had measured herself. Towards midnight "
    "the fog came down. She slowed the engines, sounded the horn, and sent the student forward to"
    " listen for the bell on the outer rocks. They heard it at 12:40, exactly where her notes "
    "said it would be, and by two the piano was standing on the quay, wrapped in blankets and "
    "perfectly dry."
)
_log = logging.getLogger(__name__)


def load_model(name: str, dtype: str | None, device: torch.device) -> Any:
    """Loads a model, without running its repository's code or unpickling its weights."""
    if not (Path(name).is_dir() or is_hub_id(name)):
        raise UsageError(f"{name!r} is neither a folder nor a Hugging Face id such as owner/model")
    transformers = import_extra("transformers", "models")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            use_safetensors=True,
            dtype=TORCH_DTYPES[dtype] if dtype else "auto",
        )
        model = model.to(device).eval()
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{name} needs its own remote code, which is never run here: "
                "load it yourself inside `with tritonbench_attn.capture(FILE):`"
            ) from error
        raise UsageError(f"cannot load {name}: {summarize(error)}") from error
    if model.main_input_name != "input_ids":
        raise UsageError(
            f"{name} takes {model.main_input_name}, not text: "
            "run it yourself inside `with tritonbench_attn.capture(FILE):`"
        )
    return model


def token_ids(name: str, model: Any, text: str | None, length: int | None, extra: int) -> Tensor:
    """Returns the text's tokens as [1, length + extra], cut short or repeated to fit."""
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 2**20
    ids = _tokenized(name, text or _DEFAULT_TEXT)
    if not ids and text:
        raise UsageError(f"{name} has no tokenizer that can read the text")
    if length is None:
        length = max(1, min(len(ids) if text else _DEFAULT_TOKENS, context - extra))
    if (total := length + extra) > context:
        raise UsageError(f"{total} tokens are more than the model's context of {context}")
    if not ids:
        _log.warning("%s has no tokenizer, so its input is random tokens", name)
        seeded = torch.Generator().manual_seed(0)
        return torch.randint(config.vocab_size, (1, total), generator=seeded)
    return torch.tensor([[ids[index % len(ids)] for index in range(total)]])


def record_model(model: Any, ids: Tensor, decode_steps: int = 0) -> Recorder:
    """Runs the model on the tokens. The last `decode_steps` go through the KV cache singly."""
    recorder, ids = Recorder(), ids.to(model.device)
    prompt = ids[:, : ids.shape[1] - decode_steps]
    is_seq2seq = model.config.is_encoder_decoder
    name = "decoder_input_ids" if is_seq2seq else "input_ids"
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    cache_name = "cache" if is_renamed else "past_key_values"
    with torch.no_grad(), watching_model(model, recorder):
        fixed: dict[str, Any] = {"use_cache": True} if decode_steps else {}
        if is_seq2seq:
            fixed["encoder_outputs"] = model.get_encoder()(input_ids=prompt)
        output = model(**{name: prompt}, **fixed)
        for step in range(prompt.shape[1], ids.shape[1]):
            if (cache := output.get(cache_name, output.get("past_key_values"))) is None:
                raise UsageError("--decode-steps needs a model with a KV cache")
            output = model(**{name: ids[:, step : step + 1], cache_name: cache}, **fixed)
    return recorder


def _tokenized(name: str, text: str) -> list[int]:
    transformers = import_extra("transformers", "models")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        ids: list[int] = tokenizer(text)["input_ids"]
    except Exception:
        return []
    # From a folder without one, transformers builds a tokenizer that knows only special tokens.
    return ids if set(ids) - set(tokenizer.all_special_ids) else []


@contextlib.contextmanager
def watching_model(model: Any, recorder: Recorder) -> Iterator[None]:
    """Hooks transformers' attention interface, which still has grouped heads, softcap and sinks.

    Older architectures bypass that interface; their SDPA calls are recorded instead.
    """
    transformers = import_extra("transformers", "models")
    names = {module: name for name, module in model.named_modules()}

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        out, weights = eager(module, q, k, v, *args, **kwargs)
        mask = args[0] if args else kwargs.get("attention_mask")
        if (bias := kwargs.get("position_bias")) is not None:
            mask = bias if mask is None else bias + mask
        sinks = {} if kwargs.get("s_aux") is None else {"sinks": kwargs["s_aux"].float()}
        with recorder.attempt(names.get(module, "")) as label:
            recorder.add(
                {"q": q, "k": k, "v": v, **sinks},
                out=out.transpose(1, 2),
                mask=mask,
                label=label,
                scale=kwargs.get("scaling"),
                softcap=kwargs.get("softcap"),
            )
        return out, weights

    transformers.AttentionInterface.register(_IMPLEMENTATION, attend)
    masks = transformers.AttentionMaskInterface
    masks.register(_IMPLEMENTATION, masks()["eager"])
    if hasattr(sys.modules[type(model).__module__], "eager_attention_forward"):
        for part in model.modules():  # some, like T5's stacks, hold their own copy of the config
            if isinstance(part, transformers.PreTrainedModel):
                part.set_attn_implementation(_IMPLEMENTATION)
    with watching_sdpa(recorder):
        yield
