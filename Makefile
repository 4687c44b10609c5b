PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
CORES := $(shell env -u OMP_NUM_THREADS nproc)

.PHONY: setup sweep test test-fast test-services lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

sweep: setup
	$(BIN)/python entrypoints/train.py -m bs=16,32,64

# Many of these tests wait for a job or a time-out, so there is one worker more than there are cores.
test: setup
	$(PYTEST) --numprocesses $$(($(CORES) + 1)) --dist worksteal --ignore tests/services

# Every test that does not start mltrace as a process.
test-fast: setup
	$(PYTEST) --numprocesses $(CORES) --dist worksteal --ignore tests/services --fast

# Needs Debian's slurmctld, slurmd, munge and postgresql. The tests start and stop them.
test-services: setup
	$(PYTEST) --numprocesses $(CORES) --dist loadfile tests/services

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
