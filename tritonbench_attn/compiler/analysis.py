"""What the compiler shows of one kernel. These figures reject bad kernels; they are not speed."""

import re
from typing import Any

from tritonbench_attn.compiler import machine_code as mc
from tritonbench_attn.compiler.figures import Figures, Loop
from tritonbench_attn.emulator.compiling import Launch
from tritonbench_attn.launches.targets import Target, excess

MAX_GRID = (2**31 - 1, 65535, 65535)
STAGES = ("ttir", "ttgir", "llir", "ptx", "amdgcn")

_TILE_EXPONENTIAL = re.compile(r"(?:math\.exp2?|exp2?f\"|tanhf\").*tensor<(\d+)x(\d+)xf32>")


def listings(launch: Launch) -> dict[str, str]:
    """Returns the kernel at each stage of compilation, by file extension."""
    asm = launch.compiled.asm
    found = {stage: asm[stage] for stage in STAGES if stage in asm}
    if "cubin" in asm:
        found["sass"] = mc.cuobjdump(asm["cubin"])
    return found


def figures(
    launch: Launch,
    target: Target,
    texts: dict[str, str],
    backend: str,
    case_id: str,
    is_backward: bool,
) -> Figures:
    """Reads a launch's figures from `texts`, which are its `listings`."""
    metadata = launch.compiled.metadata
    code = mc.parse_sass(texts["sass"]) if target.is_nvidia else mc.parse_gcn(texts["amdgcn"])
    threads = metadata.num_warps * target.warp_size
    tiles = score_tiles(texts.get("ttir", ""))
    loops = [_loop_figures(body, tiles, threads) for body in mc.innermost_loops(code)]
    costs = [cost for loop in loops if (cost := loop["instructions_per_score"]) is not None]
    products = {kind: mc.count(code, pattern) for kind, pattern in mc.TENSOR_CORE.items()}
    registers, spill_bytes = _registers(texts, code)
    return {
        "kernel": metadata.name,
        "arch": target.name,
        "hash": launch.compiled.hash,
        "config": {name: _plain(value) for name, value in launch.config.items()},
        "first_config": launch.is_first_config,
        "warps": metadata.num_warps,
        "stages": metadata.num_stages,
        "grid": list(launch.grid),
        "registers": registers,
        "spill_bytes": spill_bytes,
        "shared_bytes": metadata.shared,
        "shared_limit_bytes": target.shared_bytes,
        "cannot_launch": _why_it_cannot_launch(launch, target),
        "instructions": len(code),
        "tensor_core": next((kind for kind, n in products.items() if n), None),
        "tensor_core_instructions": sum(products.values()),
        "wgmma_serialised": mc.serialises_wgmma(code),
        "tma_instructions": mc.count(code, mc.TMA),
        "async_copy_instructions": mc.count(code, mc.ASYNC_COPY),
        "instructions_per_score": min(costs, default=None),
        "loops": loops,
        "backend": backend,
        "case_id": case_id,
        "pass": "bwd" if is_backward else "fwd",
    }


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else str(value)


def _registers(texts: dict[str, str], code: mc.Code) -> tuple[int, int]:
    def number(pattern: str, text: str) -> int:
        found = re.search(pattern, text)
        if found is None:
            raise RuntimeError(f"the compiler's listing lacks {pattern}")
        return int(found[1])

    if "sass" in texts:
        registers, spilled = number(r"REG:(\d+)", texts["sass"]), mc.spilled_bytes(code)
    else:
        registers = number(r"\.vgpr_count:\s+(\d+)", texts["amdgcn"])
        spilled = number(r"\.private_segment_fixed_size:\s+(\d+)", texts["amdgcn"])
    return registers, spilled


def _why_it_cannot_launch(launch: Launch, target: Target) -> str | None:
    if too_large := excess(launch.compiled.metadata, target):
        needed, limit, memory = too_large
        unit = "bytes" if memory == "shared memory" else "columns"
        return f"needs {needed} {unit} of {memory}, of {limit}"
    if target.is_nvidia and any(n > most for n, most in zip(launch.grid, MAX_GRID, strict=False)):
        return f"its grid {launch.grid} exceeds {MAX_GRID}"
    return None


def score_tiles(ttir: str) -> set[tuple[int, int]]:
    """Finds each loop with a softmax: its scores a step, and the exponentials that each costs."""
    open_loops: list[tuple[int, list[int]]] = []
    areas_by_loop = []
    for line in ttir.splitlines():
        indent = len(line) - len(line.lstrip())
        if open_loops and indent <= open_loops[-1][0] and not line.strip().startswith("} do"):
            open_loops.pop()
        if re.search(r"\bscf\.(for|while)\b", line):
            open_loops.append((indent, []))
            areas_by_loop.append(open_loops[-1][1])
        elif open_loops and (tile := _TILE_EXPONENTIAL.search(line)):
            open_loops[-1][1].append(int(tile[1]) * int(tile[2]))
    return {(max(areas), areas.count(max(areas))) for areas in areas_by_loop if areas}


def _loop_figures(body: mc.Code, tiles: set[tuple[int, int]], threads: int) -> Loop:
    scores = _scores_per_step(mc.count(body, mc.EXPONENTIAL) * threads, tiles)
    return {
        "instructions": len(body),
        "scores": scores,
        "instructions_per_score": round(len(body) * threads / scores, 2) if scores else None,
        "spill_instructions": mc.count(body, mc.SPILL_ACCESS),
    }


def _scores_per_step(exponentials: int, tiles: set[tuple[int, int]]) -> int | None:
    """Tells which tile a machine loop works on by the exponentials that it computes.

    A tile too small for its warps is computed by several at once. That waste is counted.
    """
    return max((area for area, each in tiles if area * each <= exponentials), default=None)
