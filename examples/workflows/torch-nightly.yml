# Runs one sweep with torch's release and with its nightly build, on the same GPU, and fails if the
# nightly is slower, less accurate, or breaks a backend. Set the repository variable
# TORCH_NIGHTLY_INDEX to the --index-url that PyTorch's install page gives for a nightly.
name: Attention on torch nightly
on:
  schedule:
    - cron: "43 11 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  compare:
    runs-on: [self-hosted, linux] # add the label of one model of GPU
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Start with no torch
        run: python -m venv --clear "$RUNNER_TEMP/venv" && echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - uses: OWNER/tritonbench-attn@REF
        id: release
        continue-on-error: true # so that the nightly is measured even if a row fails here
        with:
          task: measure
          run-flags: --device cuda --suite nightly --repeats 3
          artifact: torch-release
      - run: pip install --pre --upgrade torch --index-url "$INDEX"
        env:
          INDEX: ${{ vars.TORCH_NIGHTLY_INDEX }}
      - uses: OWNER/tritonbench-attn@REF
        with:
          task: measure
          run-flags: --device cuda --suite nightly --repeats 3
          baseline: ${{ steps.release.outputs.results || 'the release was not measured' }}
          artifact: torch-nightly
