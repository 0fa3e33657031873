PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0

.PHONY: run test test-torch resolve-torch test-image lint benchmarks gpu-check

run: $(VENV)/.installed
	$(BIN)/ulpgate serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist loadfile -m 'not torch and not packaging' $(ARGS)

# One resolution of our requirements and PyTorch's together, so a conflict fails here.
test-torch: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --editable '.[dev]' '$(TORCH)' 'triton>=3.5; sys_platform == "linux"'
	$(BIN)/pip check
	$(BIN)/pytest -n auto --dist loadfile -m torch $(ARGS)

resolve-torch: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --dry-run --editable '.[dev]' '$(TORCH)'

# The Dockerfile's install steps and command, in a fresh environment and without Docker.
test-image: $(VENV)/.installed-dev
	$(BIN)/pytest tests/test_packaging.py -m packaging

lint: $(VENV)/.installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.sweeps
	$(BIN)/python -m benchmarks.search_rate
	$(BIN)/python -m benchmarks.row_search
	$(BIN)/python -m benchmarks.kernels

# For a machine with an NVIDIA GPU and a driver for CUDA 13.
gpu-check: $(VENV)/.installed-dev
	$(BIN)/ulpgate doctor
	$(BIN)/pytest tests/gpu -m gpu
	$(BIN)/python -m benchmarks.gpu_sweep

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]' $(PINS)
	touch $@ $(VENV)/.installed
