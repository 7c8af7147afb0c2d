#!/usr/bin/env bash
# Tests other versions of torch, without the libraries that are built for the pinned one.
# Usage: scripts/test_versions.sh VENV PYTHON [pip arguments...]
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$1 python=$2
shift 2

[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
"$venv/bin/pip" install --quiet --editable '.[report,slurm]' pytest einops "$@"
"$venv/bin/pip" list 2>/dev/null | grep -E '^(torch|triton|numpy) '

left_out=(
    # These need a tool of the dev extra, or a library that is built for the pinned torch.
    tests/report tests/results/test_wrong_types.py tests/test_docs.py tests/gate/test_flash_attn.py
    tests/operators/backends/test_real_libraries.py tests/operators/backends/test_fwd_only.py
    tests/action tests/revisions/test_history.py
    # These are slow, and what they test does not depend on torch's version.
    tests/revisions/test_bisect.py tests/revisions/test_links.py tests/gate/test_lossy.py
)
run_tests() { "$venv/bin/pytest" "${left_out[@]/#/--ignore=}" "$@"; }

status=0
"$venv/bin/python" -m scripts.gpu_check "$(mktemp -d)" --minutes 30 || status=1
TEST_ARCH=sm_90 run_tests -m 'cuda and not (clock or exhaustive)' -k 'not xformers' || status=1
TEST_ARCH=sm_90 TEST_CLOCK=1 run_tests -m clock || status=1
run_tests -m 'not cuda and not exhaustive' || status=1
exit $status
