name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      TORCH: torch --index-url https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
      - run: make test

  # The installed package on each real system: it examines a real torch, and cures a script that asks for NCCL.
  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.9", "3.13"]
        include:
          - python: "3.9"
            torch: torch==2.4.1
          - python: "3.13"
            torch: torch
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "${{ matrix.torch }}" --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install . numpy
      - run: ddpdoctor run --fix -o report.json -- python tests/lab/train.py --spawn --ddp nccl tcp://127.0.0.1:29571
      - if: failure()
        run: ddpdoctor -v
