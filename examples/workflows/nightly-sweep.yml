# Times a sweep on a GPU each night, compares it with an accepted baseline, and publishes the
# report to GitHub Pages. Results are kept on the branch `attention-results`.
#
# Copy this to .github/workflows/, set the runner's labels and SWEEP, and set the repository variable
# TRITONBENCH_ATTN_SOURCE to a git URL (git+https://HOST/OWNER/REPO@COMMIT) or a path.
# In the repository's settings, set the source of Pages to GitHub Actions.
name: Attention nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the baseline, even if it regressed or is undecided
        type: boolean
        default: false

permissions:
  contents: read

concurrency: attention-nightly

env:
  SWEEP: --device cuda --suite nightly --repeats 3 # add --kernel FILE.py:FUNCTION for your own
  SOURCE: ${{ vars.TRITONBENCH_ATTN_SOURCE }}

jobs:
  measure:
    runs-on: [self-hosted, linux] # add the label of one model of GPU
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        run: |
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "${SOURCE:?set the repository variable TRITONBENCH_ATTN_SOURCE}"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Measure
        run: |
          read -ra sweep <<< "$SWEEP"
          tritonbench-attn run "${sweep[@]}" --save tonight.jsonl

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: tonight
          path: tonight.jsonl
          overwrite: true

  compare:
    needs: measure
    if: ${{ !cancelled() }} # a night with a wrong or crashing kernel is the one to report
    runs-on: ubuntu-latest
    permissions:
      contents: write
    outputs:
      reported: ${{ steps.page.outcome == 'success' }}
    env:
      ACCEPT: ${{ inputs.accept }}
      MEASURED: ${{ needs.measure.result }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: tonight

      - name: Install # reports need no torch
        run: |
          pip install --no-deps "${SOURCE:?set the repository variable TRITONBENCH_ATTN_SOURCE}"
          pip install msgspec pandas tabulate scipy altair vl-convert-python

      - name: Fetch earlier results
        run: |
          found=$(git ls-remote --heads origin attention-results)
          if [ -n "$found" ]; then
            git fetch --depth 1 origin attention-results
            git worktree add --detach history FETCH_HEAD
          else
            git worktree add --detach --no-checkout history
            git -C history switch --orphan attention-results
          fi

      - name: Compare
        id: compare
        run: |
          # A regression (exit 1) fails the job, and so does an undecided comparison (exit 3).
          if [ -f history/baseline.jsonl ]; then
            tritonbench-attn compare history/baseline.jsonl tonight.jsonl --format markdown >> "$GITHUB_STEP_SUMMARY" || [ "$ACCEPT" = true ]
          fi

      - name: Keep the results
        id: keep
        if: ${{ !cancelled() && steps.compare.outcome != 'skipped' }}
        env:
          COMPARED: ${{ steps.compare.outcome }}
        run: |
          cd history
          mkdir -p runs
          cp ../tonight.jsonl "runs/$(date -u +%F)-$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT.jsonl"
          # The baseline stays put until someone accepts another, so small slowdowns add up.
          if [ "$ACCEPT" = true ] || { [ ! -f baseline.jsonl ] && [ "$MEASURED" = success ]; }; then
            cp ../tonight.jsonl baseline.jsonl
          fi
          find runs -name '*.jsonl' | sort | head -n -60 | xargs -r rm
          git add --all
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit -m "Add the results of $GITHUB_SHA (comparison: $COMPARED)"
          git push origin HEAD:refs/heads/attention-results

      - name: Report
        if: ${{ !cancelled() && steps.keep.outcome == 'success' }}
        run: |
          tritonbench-attn report history/runs --format html -o site/index.html
          tritonbench-attn report tonight.jsonl --format csv -o site/latest.csv

      - uses: actions/upload-pages-artifact@v3
        id: page
        if: ${{ !cancelled() && hashFiles('site/index.html') != '' }}
        with:
          path: site

  publish:
    needs: compare
    if: ${{ !cancelled() && needs.compare.outputs.reported == 'true' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/deploy-pages@v4
        id: deploy
