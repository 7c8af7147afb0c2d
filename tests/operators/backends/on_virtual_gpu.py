"""A program: `PLUGIN BACKEND...` prints each backend's outcomes on a virtual GPU, as JSON.

The libraries need a process each, as some break each other.
"""

import json
import sys

from tests.helpers import VIRTUAL_ARCH
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.launches.targets import TARGETS

if __name__ == "__main__":
    virtual_gpu.install(TARGETS[VIRTUAL_ARCH or "sm_90"])
    from tests.operators.backends.matrix import ALL_CASES, outcomes
    from tritonbench_attn.backends.backend import BACKENDS
    from tritonbench_attn.backends.plugins import load_installed_plugins
    from tritonbench_attn.user_code.loading import load_module

    load_installed_plugins()
    if sys.argv[1]:
        load_module(sys.argv[1])
    found = {name: outcomes(BACKENDS[name], "cuda:0", ALL_CASES) for name in sys.argv[2:]}
    print(json.dumps(found))
