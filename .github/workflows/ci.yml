name: CI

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
  linux:
    runs-on: ubuntu-24.04
    container: { image: "python:3.11-bookworm", options: --init } # .ci/run installs Debian's packages
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # tests run the releases' own code
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: .ci/run --small-disk

  # A runner guarantees 14 GB of disk, which is too little for two installs of torch's CUDA libraries.
  lowest-versions:
    runs-on: ubuntu-24.04
    container: { image: "python:3.11-bookworm", options: --init }
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: git config --global --add safe.directory '*'
      - run: .ci/lowest-versions

  laptops:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -e ".[dev]"
      - run: fasticl doctor
      - run: fasticl train-grid --phi 15:180:15 --n 4:2048
      - run: CI= PYTHONUTF8=1 pytest -n 2 # with CI set, a test that lacks Chromium or mamba-ssm fails
        shell: bash
