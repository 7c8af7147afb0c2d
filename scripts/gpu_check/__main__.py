"""Runs all that needs a real GPU, most important first, within a time limit.

FOLDER gets report.md, results.jsonl and logs.zip, which are kept up to date as it runs. The same
command goes on where the last one stopped. It installs nothing. With no GPU it is a rehearsal.
It exits 1 on a failure, a library's known faults aside, and 3 if steps are left to do.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from scripts.gpu_check.site_folder import expose_checkout, unpack_missing
from tritonbench_attn.errors import ExitCode, RunError, UsageError


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit (default: 9)")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as work:
        expose_checkout(Path(site))
        try:
            unpack_missing(Path(site))
            from scripts.gpu_check.run import check  # which imports what was just unpacked

            return check(args.folder.resolve(), Path(work), 60 * args.minutes)
        except (UsageError, RunError) as error:
            print(f"gpu-check: error: {error}", file=sys.stderr)
            return ExitCode.BAD_INPUT if isinstance(error, UsageError) else ExitCode.COULD_NOT_RUN


if __name__ == "__main__":
    sys.exit(main())
