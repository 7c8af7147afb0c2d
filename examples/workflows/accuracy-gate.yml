# Fails a pull request whose attention kernel gives a wrong answer, or is slower than at its base.
# It needs no GPU and no secret. Name the kernel in pyproject.toml, or with the input `kernel`.
name: Attention
on: pull_request
permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: OWNER/tritonbench-attn@REF
