#!/usr/bin/env bash
# Tests other versions of torch, with only the core dependencies and pytest.
# Usage: scripts/test_versions.sh VENV PYTHON [pip arguments...]
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$1 python=$2
shift 2

[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
"$venv/bin/pip" install --quiet --editable . pytest "$@"
"$venv/bin/pip" list 2>/dev/null | grep -E '^(torch|triton|numpy) '

# These need an extra, or a library that is built for the pinned torch.
left_out=(
    tests/report tests/results/test_wrong_types.py tests/test_docs.py tests/gate/test_flash_attn.py
    tests/operators/backends/test_real_libraries.py tests/operators/backends/test_fwd_only.py
)
"$venv/bin/python" -m scripts.gpu_check "$(mktemp -d)" --minutes 30
TEST_ARCH=sm_90 "$venv/bin/pytest" -m 'cuda and not (clock or exhaustive)' -k 'not xformers' \
    "${left_out[@]/#/--ignore=}"
TEST_ARCH=sm_90 TEST_CLOCK=1 "$venv/bin/pytest" -m clock "${left_out[@]/#/--ignore=}"
"$venv/bin/pytest" -m 'not cuda and not exhaustive' "${left_out[@]/#/--ignore=}"
