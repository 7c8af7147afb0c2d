"""Reads NVIDIA's SASS and AMD's GCN assembly: instructions, and the loops that they form."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

from tritonbench_attn.errors import RunError

TENSOR_CORE = {
    "wgmma": re.compile(r"[HQIB]GMMA"),
    "tcgen05": re.compile(r"UTC\w*MMA"),
    "mma": re.compile(r"[HQIBDO]MMA"),
    "mfma": re.compile(r"v_s?mfma"),
}
TMA = re.compile(r"UTMA(LDG|STG|REDG)")
ASYNC_COPY = re.compile(r"LDGSTS")
EXPONENTIAL = re.compile(r"MUFU\.EX2|v_exp_f32")
SPILL_ACCESS = re.compile(r"(LDL|STL)\b|scratch_(load|store)")

_SASS_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: str
    jumps_to: int | None = None  # the index of a branch's target


Code = list[Instruction]


def count(code: Code, pattern: re.Pattern[str]) -> int:
    return sum(1 for instruction in code if pattern.match(instruction.opcode))


def cuobjdump(cubin: bytes) -> str:
    """Returns a binary's resource usage and SASS, from the disassembler that Triton ships."""
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    disassembler = Path(triton.knobs.nvidia.nvdisasm.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run(
            [tool, "-res-usage", "-sass", file.name],
            env=os.environ | {"NVDISASM_PATH": str(disassembler.parent)},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RunError(
            f"the disassembler of triton {triton.__version__} cannot read this GPU's code "
            f"({done.stderr.strip()}). Install a newer triton"
        )
    return done.stdout


def parse_sass(listing: str) -> Code:
    lines = _SASS_LINE.findall(listing)
    index_at = {int(address, 16): index for index, (address, *_) in enumerate(lines)}
    code = []
    for _, _, opcode, operands in lines:
        target = re.search(r"0x[0-9a-f]+", operands) if opcode.startswith("BRA") else None
        jumps_to = index_at.get(int(target[0], 16)) if target else None
        code.append(Instruction(opcode, operands.strip(), jumps_to))
    return code


def parse_gcn(listing: str) -> Code:
    labels: dict[str, int] = {}
    lines: list[tuple[str, str]] = []
    for line in listing.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = len(lines)
        elif found := re.match(r"\s+((?:[sv]|ds|buffer|global|flat|scratch)_\w+)([^;]*)", line):
            lines.append((found[1], found[2].strip()))
    return [Instruction(opcode, operands, labels.get(operands)) for opcode, operands in lines]


def innermost_loops(code: Code) -> list[Code]:
    """Finds the innermost loops that hold a tensor-core instruction or an exponential."""
    exits = [i for i, line in enumerate(code) if line.opcode in ("EXIT", "s_endpgm")]
    spans: dict[int, int] = {}
    for index, line in enumerate(code):
        # SASS retries a failed barrier wait after the last exit, and jumps back from there.
        is_retry = line.opcode.startswith("BRA") and index > max(exits, default=len(code))
        if line.jumps_to is not None and line.jumps_to <= index and not is_retry:
            body = code[line.jumps_to : index + 1]
            if any(count(body, pattern) for pattern in (EXPONENTIAL, *TENSOR_CORE.values())):
                spans[line.jumps_to] = index
    return [
        code[first : last + 1]
        for first, last in sorted(spans.items())
        if not any(first < other and end <= last for other, end in spans.items())
    ]


def spilled_bytes(code: Code) -> int:
    """Counts the bytes that a thread stores to local memory: ptxas's "spill stores"."""
    widths = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
    stores = (line.opcode.split(".") for line in code if re.match(r"STL\b", line.opcode))
    return sum(next((widths[part] for part in parts if part in widths), 4) for parts in stores)


def serialises_wgmma(code: Code) -> bool:
    """Whether ptxas gave up on overlapping wgmma instructions, and waits for each one."""
    products = [line for line in code if TENSOR_CORE["wgmma"].match(line.opcode)]
    return len(products) > 4 and all("gsb0" in line.operands for line in products)
