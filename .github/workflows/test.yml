name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  linux:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # With micromamba on PATH, .ci/run also tests llama.cpp, and the README's commands on the newest Python.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: micromamba --version && .ci/run
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
  macos:
    runs-on: macos-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
      - run: make check
      - run: make test
      - run: make test-slow
      - name: Gate Homebrew's llama.cpp
        run: |
          brew install llama.cpp
          .venv/bin/voxgate check llama-2507 --engine llama.cpp --unpooled --allow padding-chunk-surplus
