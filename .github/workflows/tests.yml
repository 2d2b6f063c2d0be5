name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    name: Linux on x86-64, all checks
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  platform:
    name: ${{ matrix.os }}, kernels and runtime
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Generate text with no PyTorch
        run: |
          python -m pip install '.[text]'
          blockwright doctor
          blockwright generate tests/program/version_2.bwx --prompt Hi --max-new-tokens 4
      - name: Install PyTorch and the test tools
        run: |
          python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
          python -m pip install '.[audio,hf]' hypothesis pytest pytest-xdist
      - run: blockwright selftest
      - run: >-
          python -m pytest --numprocesses auto --dist loadfile -m "not slow and not gpu"
          tests/runtime tests/program tests/layout
