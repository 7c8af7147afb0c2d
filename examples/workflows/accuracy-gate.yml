# Fails a pull request whose attention kernel gives a wrong answer, or is slower than at its base.
# It needs no GPU: on a CPU, Triton kernels run in the interpreter, and get no time.
#
# Copy this to .github/workflows/, set KERNEL and CASES, and set the repository variable
# TRITONBENCH_ATTN_SOURCE to a git URL (git+https://HOST/OWNER/REPO@COMMIT) or a path.
name: Attention accuracy

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: attention-accuracy-${{ github.ref }}
  cancel-in-progress: true

env:
  KERNEL: kernels/attention.py:attention
  CASES: --batch 1 --n-heads 2 --d-head 64 --seq-len 128,256
  SOURCE: ${{ vars.TRITONBENCH_ATTN_SOURCE }}

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # a pull request is checked out merged, so HEAD^ is its base
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        run: pip install "${SOURCE:?set the repository variable TRITONBENCH_ATTN_SOURCE}" altair vl-convert-python

      - name: Check
        run: tritonbench-attn check --device cpu --kernel "$KERNEL" --save check.jsonl

      - name: Compare with the base
        run: |
          git cat-file -e "HEAD^:${KERNEL%:*}" || exit 0  # a new kernel has no base
          read -ra cases <<< "$CASES"
          tritonbench-attn run --kernel "$KERNEL" "${cases[@]}" --against HEAD^ --format markdown >> "$GITHUB_STEP_SUMMARY"

      - name: Report
        if: ${{ !cancelled() && hashFiles('check.jsonl') != '' }}
        run: |
          tritonbench-attn report check.jsonl --format markdown >> "$GITHUB_STEP_SUMMARY"
          tritonbench-attn report check.jsonl --format junit -o junit.xml
          tritonbench-attn report check.jsonl --format html -o report.html

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: attention-accuracy
          path: |
            check.jsonl
            junit.xml
            report.html
