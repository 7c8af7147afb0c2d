name: tritonbench-attn
description: Checks an attention kernel against a float64 reference, and times it against its base.
branding:
  icon: check-circle
  color: green

inputs:
  task:
    description: >-
      `gate` checks and times a change against its base. `measure` times a sweep. `track` adds the
      results of `measure` to a branch, and compares them with the baseline there.
    default: gate
  kernel:
    description: FILE.py:FUNCTION, one on each line. By default, those of pyproject.toml.
    default: ""
  check-flags:
    description: More flags for `check`.
    default: ""
  run-flags:
    description: More flags for `run`, such as the cases to time.
    default: ""
  compare-flags:
    description: For `measure` and `track`, `--threshold` and `--relative-to`.
    default: ""
  base:
    description: For `gate`, the revision to compare with, or `none`. By default, the event's base.
    default: ""
  baseline:
    description: For `measure`, a results file to compare with.
    default: ""
  branch:
    description: For `track`, the branch that keeps the results.
    default: attention-results
  accept:
    description: For `track`, `true` makes these results the baseline.
    default: "false"
  artifact:
    description: The name of the artifact. `track` reads it, and adds `-history` for its own.
    default: attention
  working-directory:
    description: Where the commands run.
    default: .

outputs:
  outcome:
    description: pass, fail or undecided.
    value: ${{ steps.task.outputs.outcome }}
  folder:
    description: The folder with the results files, index.html, junit.xml and results.csv.
    value: ${{ steps.prepare.outputs.folder }}
  results:
    description: The results file of `measure`.
    value: ${{ steps.task.outputs.results }}

runs:
  using: composite
  steps:
    - name: Prepare
      id: prepare
      shell: bash
      run: |
        echo "folder=$(mktemp -d "$RUNNER_TEMP/attention-XXXXXX")" >> "$GITHUB_OUTPUT"
        needs=$({ python --version; cat "$GITHUB_ACTION_PATH/pyproject.toml"; } | sha256sum)
        echo "needs=${needs:0:16}" >> "$GITHUB_OUTPUT"

    - name: Cache the downloads
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/attention-pip
        key: tritonbench-attn-pip-${{ runner.os }}-${{ runner.arch }}-${{ steps.prepare.outputs.needs }}

    - name: Cache compiled kernels
      if: inputs.task == 'gate'
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/attention-triton
        key: tritonbench-attn-triton-${{ runner.os }}-${{ inputs.artifact }}-${{ github.sha }}
        restore-keys: tritonbench-attn-triton-${{ runner.os }}-${{ inputs.artifact }}-

    - name: Install
      shell: bash
      env:
        PIP_CACHE_DIR: ${{ runner.temp }}/attention-pip
      run: python -m pip install --quiet "${GITHUB_ACTION_PATH}[report]"

    - name: Fetch the results
      if: inputs.task == 'track'
      uses: actions/download-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.prepare.outputs.folder }}

    - name: Run the task
      id: task
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        FOLDER: ${{ steps.prepare.outputs.folder }}
        TRITON_CACHE_DIR: ${{ runner.temp }}/attention-triton
        INPUT_TASK: ${{ inputs.task }}
        INPUT_KERNEL: ${{ inputs.kernel }}
        INPUT_CHECK_FLAGS: ${{ inputs.check-flags }}
        INPUT_RUN_FLAGS: ${{ inputs.run-flags }}
        INPUT_COMPARE_FLAGS: ${{ inputs.compare-flags }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_BRANCH: ${{ inputs.branch }}
        INPUT_ACCEPT: ${{ inputs.accept }}
      run: python -P -m tritonbench_attn.action "$FOLDER"

    - name: Keep the reports
      if: ${{ !cancelled() && steps.task.outcome != 'skipped' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}${{ inputs.task == 'track' && '-history' || '' }}
        path: ${{ steps.prepare.outputs.folder }}
        overwrite: true
