"""Tries a user's mask_mod and score_mod first, so that a fault in one is a usage error."""

import torch

from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.masks import over_grid
from tritonbench_attn.user_code.loading import function_source, load_function


def check_functions(case: Case, *, on_cpu: bool) -> None:
    """Calls each function at the case's first and last indices, as flex_attention would."""
    on_cpu = on_cpu and not virtual_gpu.architecture()  # it has a CPU's sizes, but CUDA tensors
    device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator(True)
    sizes = (case.batch, case.n_heads, case.seq_len, case.seq_len_kv)
    batches, *grid = (torch.tensor([0, size - 1], device=device) for size in sizes)
    for source, is_score in ((case.mask_mod, False), (case.score_mod, True)):
        if source is None:
            continue
        if function_source(source.location) != source:
            raise UsageError(f"{source.location} has changed since this case was stored")
        kind = (
            "score_mod(score, b, h, q_idx, kv_idx)" if is_score else "mask_mod(b, h, q_idx, kv_idx)"
        )
        function = over_grid(load_function(source.location), takes_score=is_score)
        for b in batches:
            scores = [torch.ones(2, 2, 2, device=device)] if is_score else []
            try:
                result = function(*scores, b, *grid)
            except Exception as error:
                raise UsageError(
                    f"{source.location} fails as a {kind}: {summarize(error)}"
                ) from error
            if not isinstance(result, torch.Tensor):
                raise UsageError(f"{source.location}: a {kind} returns one tensor")
            is_right = result.is_floating_point() if is_score else result.dtype == torch.bool
            if not is_right or result.shape != (2, 2, 2):
                wanted = "one floating-point score" if is_score else "one boolean"
                got = f"{result.dtype} of shape {list(result.shape[3:])}"
                raise UsageError(f"{source.location}: a {kind} returns {wanted}, not {got}")
