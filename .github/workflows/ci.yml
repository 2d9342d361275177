name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        command: ${{ fromJSON(github.event_name == 'schedule' && '["make test-matrix", "make bench", "make accuracy"]' || '[".ci/run"]') }}
    runs-on: ubuntu-latest
    timeout-minutes: ${{ github.event_name == 'schedule' && 360 || 45 }}
    # The lab is written for Debian 12. It makes namespaces and runs Slurm, and its Pythons need the runner's larger disk.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size 2g
      volumes: ["/mnt:/cache"]
    env:
      TORCH: torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      XDG_CACHE_HOME: /cache
    steps:
      - uses: actions/checkout@v4
      - run: git config --system --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ${{ matrix.command }}

  # The installed package on each real system. Most tests need Linux, so only some in-process ones run here.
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
      - run: python -m pip install ".[test]"
      - name: Fix a script that asks for NCCL
        run: ddpdoctor run --fix -o report.json -- python tests/lab/train.py --spawn --ddp nccl tcp://127.0.0.1:29571
      - name: Name the rank that hangs
        run: |
          python tests/lab/scripts/hanging.py lock 1 spawn 2 > job.log 2>&1 &
          until [ -e ready-0 ] && [ -e ready-1 ]; do kill -0 $!; sleep 1; done
          attach=("$(command -v ddpdoctor)" attach --json)
          [ "$RUNNER_OS" = Windows ] || attach=(sudo "${attach[@]}")
          "${attach[@]}" | tee attach.json || true
          jq --exit-status '.findings[0] | .code == "rank-stuck" and .ranks == [1]' attach.json
      - name: In-process tests
        run: >-
          python -X utf8 -m pytest -m "not lab and not matrix"
          tests/diagnosis/test_root_causes.py tests/logs/test_diagnosis.py tests/model/test_majority.py
          tests/model/test_serialize.py tests/output/test_secrets.py tests/ranks/test_places.py
      - if: failure()
        run: ddpdoctor -v
