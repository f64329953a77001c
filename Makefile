PYTHON ?= python3
# Without a CONFIG, a small SAC that is done too soon for compiling to pay.
QUICK = --model.net_arch '[64, 64]' --trainer.max_steps 8000 --trainer.val_check_interval 1000
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST = $(VENV)/lowest
MJLAB = $(VENV)/mjlab
TORCH = torch==2.13.0

.PHONY: run test test-all test-lowest test-mjlab lint bench

run: $(VENV)/.run
	$(BIN)/python -m lightning_rl fit --config $(or $(CONFIG),sac_pendulum.yaml $(QUICK)) $(ARGS)

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# The tests again, with every dependency but torch at the lower bound that pyproject.toml gives it.
# Ray is only imported, because its test knows how to keep only a recent release off the network.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -oE '"[^"]+>=[0-9.]+' pyproject.toml | sed -E '/"torch>/d; s/"|\[.*\]//g; s/>=/==/' \
		> $(LOWEST)/bounds.txt
	$(LOWEST)/bin/python -m pip install --quiet $(TORCH)
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/bounds.txt --editable ".[dev]"
	$(LOWEST)/bin/python -c "import ray, tensorboard.main"
	$(LOWEST)/bin/python -m pytest -n 2 --dist worksteal -m "not slow" \
		--ignore tests/studies/test_ray.py $(ARGS)

# mjlab pins its own MuJoCo, so it gets a virtual environment of its own.
test-mjlab:
	$(MAKE) VENV=$(MJLAB) $(MJLAB)/.mjlab
	$(MJLAB)/bin/python -m pip install --quiet pytest
	$(MJLAB)/bin/python -m pytest tests/envs/test_mjlab.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

EXTRAS_run = atari,pixels
EXTRAS_dev = dev
EXTRAS_bench = bench
EXTRAS_mjlab = mjlab

# Torch comes first and pinned, so that no other package chooses its version.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
