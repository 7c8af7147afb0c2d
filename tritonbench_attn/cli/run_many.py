"""Carries out each benchmark of a TRITONBENCH_RUN_CONFIG file as one `run`."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tritonbench_attn.cli import run
from tritonbench_attn.errors import ExitCode, RunError, UsageError, at
from tritonbench_attn.progress import log
from tritonbench_attn.tritonbench.run_config import Benchmark, read_run_config

Parse = Callable[[Sequence[str]], argparse.Namespace]


def run_all(path: Path, arguments: Sequence[str], parse: Parse) -> int:
    """Runs every benchmark of the file, each with the command line's `arguments` added."""
    benchmarks = read_run_config(path)
    _validate(path, benchmarks, arguments, parse)
    codes = []
    for benchmark in benchmarks:
        log(f"benchmark {benchmark.name!r}")
        before = dict(os.environ)
        os.environ.update(benchmark.environ)  # workers inherit it
        try:
            codes.append(run.main(parse([*benchmark.arguments, *arguments])))
        except (UsageError, RunError) as error:
            log(f"error: {path}: {benchmark.name!r}: {error}")
            # Exit 2 promises that nothing ran.
            is_all = len(benchmarks) == 1 and isinstance(error, UsageError)
            codes.append(ExitCode.BAD_INPUT if is_all else ExitCode.COULD_NOT_RUN)
        finally:
            os.environ.clear()
            os.environ.update(before)
    return min(filter(None, codes), default=ExitCode.OK)


def _validate(
    path: Path, benchmarks: Sequence[Benchmark], arguments: Sequence[str], parse: Parse
) -> None:
    writers: dict[object, str] = {}
    for benchmark in benchmarks:
        with at(f"{path}: {benchmark.name!r}"):
            args = parse([*benchmark.arguments, *arguments])
            config = run.config_from(args)
            ops = config.workload.operators
            in_folder = [args.output_dir / op for op in ops] if args.output_dir else []
            for file in filter(None, (config.save, args.output, args.output_json, *in_folder)):
                if writers.setdefault(file.resolve(), benchmark.name) != benchmark.name:
                    raise UsageError(
                        f"it would overwrite {file}, which {writers[file.resolve()]!r} writes: "
                        "give each benchmark an output of its own"
                    )
