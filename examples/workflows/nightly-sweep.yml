# Times a sweep on a GPU each night, compares it with an accepted baseline, and publishes the
# report. In the repository's settings, set the source of Pages to GitHub Actions.
name: Attention nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the baseline
        type: boolean
permissions:
  contents: read
concurrency: attention-nightly

jobs:
  measure:
    runs-on: [self-hosted, linux] # add the label of one model of GPU
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: OWNER/tritonbench-attn@REF
        with:
          task: measure
          run-flags: --device cuda --suite nightly --repeats 3

  track:
    needs: measure
    if: ${{ !cancelled() }} # a night with a wrong kernel is the one to report
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
      id-token: write
    environment: github-pages
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: OWNER/tritonbench-attn@REF
        id: track
        with:
          task: track
          accept: ${{ inputs.accept }}
      - uses: actions/upload-pages-artifact@v3
        if: ${{ !cancelled() && steps.track.outputs.outcome }}
        with:
          path: ${{ steps.track.outputs.folder }}
      - uses: actions/deploy-pages@v4
        if: ${{ !cancelled() && steps.track.outputs.outcome }}
