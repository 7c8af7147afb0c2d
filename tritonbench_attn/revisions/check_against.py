"""`check`, with each kernel's old self beside it if --against names a revision."""

import functools
from collections.abc import Iterator

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import UsageError
from tritonbench_attn.gate.check import Checked, check
from tritonbench_attn.gate.lineup import in_workers
from tritonbench_attn.revisions.two_revisions import TwoRevisions


def check_in_workers(config: CheckConfig) -> Iterator[Checked]:
    if config.against is None:
        return check(config)
    if not (config.only or config.locations):
        raise UsageError("--against needs your kernel: name it with --kernel, --plugin or --only")
    return check(config, functools.partial(in_workers, make_workers=TwoRevisions))
