PYTHON ?= python3
CONFIG ?= sac_pendulum.yaml
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test test-all lint bench

run: $(VENV)/.run
	$(BIN)/python -m lightning_rl fit --config $(CONFIG) $(ARGS)

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

EXTRAS_run = atari,pixels
EXTRAS_dev = dev
EXTRAS_bench = bench

# Torch comes first and pinned, so that no other package chooses its version.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
