"""`capture`: record a real model's attention calls."""

import argparse
import contextlib
import shlex
from pathlib import Path

from tritonbench_attn.capture_request import CaptureRequest
from tritonbench_attn.cli.parser import Parser, argument_type
from tritonbench_attn.config import Config
from tritonbench_attn.errors import ExitCode, UsageError, at
from tritonbench_attn.options import positive
from tritonbench_attn.parsing import values
from tritonbench_attn.progress import log
from tritonbench_attn.workloads.capturing import Captured

EXAMPLES = """\
  tritonbench-attn capture openai-community/gpt2 -o gpt2.safetensors
  tritonbench-attn --inputs gpt2.safetensors --dtype bf16
"""


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id, or a folder with a saved model")
    add("-o", "--output", required=True, metavar="FILE", help="the safetensors file to write")
    add("--force", action="store_true", help="overwrite FILE")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", help="what the model reads (default: a built-in paragraph)")
    source.add_argument("--text-file", type=Path, metavar="FILE", help="the same, from a file")
    add(
        "--seq-len",
        type=argument_type(positive(int)),
        metavar="N",
        help="cut or repeat the text to N tokens (default: all of your text, or 128)",
    )
    add(
        "--decode-steps",
        type=argument_type(positive(int, or_zero=True)),
        default=0,
        metavar="N",
        help="then record N steps of one token against the KV cache",
    )
    add("--dtype", help="run the model in bf16, fp16 or fp32 (default: its own)")
    parser.add_options(Config, "device")


def main(args: argparse.Namespace) -> int:
    from tritonbench_attn.process.supervisor import Worker

    request = _request(args)
    log(f"Running {request.model}")
    with contextlib.closing(Worker(Config.from_flags(args.flags, interpret=False))) as worker:
        result = worker.ask(request)
    print(_summary(result, request.output))
    for refusal in result.refused:
        log(f"left out: {refusal}")
    return ExitCode.COULD_NOT_RUN if result.refused else ExitCode.OK


def _request(args: argparse.Namespace) -> CaptureRequest:
    from tritonbench_attn.parsing.documents import read_text

    text = args.text
    if args.text_file:
        with at(str(args.text_file)):
            text = read_text(args.text_file)
    if text is not None and not text.strip():
        raise UsageError("the text is empty")
    dtype = values.dtype(args.dtype) if args.dtype else None
    if dtype == "fp8":
        raise UsageError("a model cannot run in fp8 here: replay with --inputs FILE --dtype fp8")
    return CaptureRequest(
        model=args.model,
        output=args.output,
        overwrite=args.force,
        text=text,
        seq_len=args.seq_len,
        decode_steps=args.decode_steps,
        dtype=dtype,
    )


def _summary(result: Captured, output: str) -> str:
    from tritonbench_attn.report.table import CASE, Column, Line, Table, as_text

    lines = []
    for number, (case, error) in enumerate(zip(result.cases, result.errors, strict=True)):
        cells = {
            Column("call"): str(number),
            Column("layer", is_text=True): case.label or "-",
            CASE: case.id,
            Column("error"): "-" if error is None else f"{error:.1e}",
        }
        lines.append(Line(cells))
    table = "\n".join(as_text(Table(lines)))
    return (
        f"{table}\n\nerror: of the model's own output, relative to the float64 reference.\n"
        f"Replay with: tritonbench-attn --inputs {shlex.quote(output)} --dtype bf16"
    )
