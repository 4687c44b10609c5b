PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup sweep test test-services lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

sweep: setup
	$(BIN)/python entrypoints/train.py -m bs=16,32,64

# The tests start mltrace hundreds of times. Where Python keeps no bytecode, each would compile it.
test: setup
	$(BIN)/python -m compileall -q mltrace
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --ignore tests/services

# Needs Debian's slurmctld, slurmd, munge and postgresql. The tests start and stop them.
test-services: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile tests/services

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
