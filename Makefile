PYTHON ?= python3
# What pip is asked for when .venv needs a torch: the newest up to the tested one that this Python can have.
# For a small CPU build:
#   make test TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= "torch<=2.13.0"
# Arguments for `make run`, `make bench` or pytest.
ARGS ?=
# For `make test-gpu`: where it writes, and where it finds what PYTHON lacks.
RESULTS ?= gpu-results
WHEELS ?= wheels
# For `make wheels`: the Pythons and the processor that the machine with the GPUs may have.
PYTHONS ?= 3.10 3.11 3.12 3.13
PROCESSOR ?= x86_64

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --quiet
PYTEST := $(BIN)/python -m pytest
HAS_TORCH := -c "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
LAB_PYTHONS := launchers linux-1.7.1 linux-cuda windows-1.7.1
MATRIX_PYTHONS := linux-1.13.1 linux-2.4.1 linux-newest installers frameworks lightning-1.5 \
	windows-1.11.0 windows-2.4.1 windows-2.9.1 windows-2.14.1 mpich open-mpi-5 intel-mpi
LAB_PACKAGES := wine wine64 nftables iproute2 util-linux slurm-wlm munge gcc curl openmpi-bin pdsh tcsh fish

.PHONY: run test lint test-lab test-matrix test-gpu wheels lab-tools accuracy bench reports reference

run: .venv/doctor
	@if $(PYTHON) $(HAS_TORCH); then \
		$(BIN)/ddpdoctor --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(ARGS); \
	else \
		echo "$(PYTHON) has no torch, so the one in .venv is examined."; \
		$(MAKE) --no-print-directory --silent .venv/torch && $(BIN)/python -m ddpdoctor $(ARGS); \
	fi

test: .venv/tools
	$(PYTEST) -n 3 --dist worksteal -m "not lab and not matrix and not gpu" $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.complexity

test-lab: .venv/tools lab-tools
	$(BIN)/python -m tests.lab.pythons $(LAB_PYTHONS)
	$(PYTEST) -n 4 --dist worksteal -m "lab and not matrix" $(ARGS)

test-matrix: .venv/tools lab-tools
	$(BIN)/python -m tests.lab.pythons $(LAB_PYTHONS) $(MATRIX_PYTHONS)
	$(PYTEST) -n 3 -m matrix $(ARGS)

test-gpu:
	@$(PYTHON) -B -m tests.gpu --results "$(RESULTS)" --wheels "$(WHEELS)" $(ARGS)

wheels: .venv/doctor
	$(BIN)/python -m tests.gpu.wheels "$(WHEELS)" --pythons $(PYTHONS) --processor $(PROCESSOR)

lab-tools:
	@command -v micromamba >/dev/null || { echo "The lab needs micromamba: https://mamba.readthedocs.io"; exit 1; }
	@dpkg --status $(LAB_PACKAGES) >/dev/null 2>&1 || { \
		as_root=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$as_root apt-get update -qq && \
		$$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(LAB_PACKAGES) >/dev/null; }

accuracy: .venv/doctor
	$(BIN)/python -m tests.accuracy $(ARGS)

bench: .venv/tools lab-tools
	$(BIN)/python -m tests.benchmarks $(ARGS)

reports: .venv/tools lab-tools
	$(BIN)/python -m tests.lab.examples

reference: .venv/tools
	$(BIN)/python -m tests.reference
	$(BIN)/ddpdoctor schema > reports/schema.json
	find tests/checks -name '*.ambr' -delete
	$(PYTEST) --quiet tests/checks -k test_case --snapshot-update

.venv/doctor: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip
	$(INSTALL) --editable .
	@touch $@

.venv/torch: | .venv/doctor
	$(BIN)/python $(HAS_TORCH) || $(INSTALL) $(TORCH)
	$(INSTALL) numpy
	@touch $@

.venv/tools: .venv/doctor .venv/torch
	$(INSTALL) --editable ".[fast,test,lint]"
	@touch $@
