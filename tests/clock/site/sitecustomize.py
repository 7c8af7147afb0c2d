"""Gives each worker the simulated GPU before it loads torch: see `simulation.environment`."""

import json
import os
import sys

if "tritonbench_attn.process" in sys.orig_argv:
    from tests.clock import simulation

    simulation.install(**json.loads(os.environ[simulation.VARIABLE]))
