# Runs one sweep with torch's release and with its nightly build, on the same GPU, and fails if the
# nightly is slower, less accurate, or breaks a backend, or if the comparison is undecided.
#
# Copy this to .github/workflows/, set the runner's labels and SWEEP, and set two repository variables:
# TRITONBENCH_ATTN_SOURCE, a git URL (git+https://HOST/OWNER/REPO@COMMIT) or a path, and
# TORCH_NIGHTLY_INDEX, the --index-url that PyTorch's install page gives for a nightly with your CUDA.
name: Attention on torch nightly

on:
  schedule:
    - cron: "43 11 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  SWEEP: --device cuda --suite nightly --repeats 3 # add --kernel FILE.py:FUNCTION for your own
  SOURCE: ${{ vars.TRITONBENCH_ATTN_SOURCE }}
  NIGHTLY_INDEX: ${{ vars.TORCH_NIGHTLY_INDEX }}

jobs:
  compare:
    runs-on: [self-hosted, linux] # add the label of one model of GPU
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        run: |
          python -m venv --clear "$RUNNER_TEMP/release"
          "$RUNNER_TEMP/release/bin/pip" install "${SOURCE:?set the repository variable TRITONBENCH_ATTN_SOURCE}"
          python -m venv --clear "$RUNNER_TEMP/nightly"
          "$RUNNER_TEMP/nightly/bin/pip" install --pre torch --index-url "${NIGHTLY_INDEX:?set the repository variable TORCH_NIGHTLY_INDEX}"
          "$RUNNER_TEMP/nightly/bin/pip" install "$SOURCE"

      - name: Measure
        run: |
          read -ra sweep <<< "$SWEEP"
          for build in release nightly; do
            # Exit 1 and 3 mean rows that failed, which the comparison judges.
            "$RUNNER_TEMP/$build/bin/tritonbench-attn" run "${sweep[@]}" --save "$build.jsonl" || [[ $? == [13] ]]
          done

      - name: Compare
        run: |
          "$RUNNER_TEMP/release/bin/tritonbench-attn" compare release.jsonl nightly.jsonl --format markdown >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: torch-nightly
          path: |
            release.jsonl
            nightly.jsonl
