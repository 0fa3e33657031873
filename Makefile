PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := build/lowest
LOWEST_TESTS := tests/approximations/numbers tests/gpu/test_triton.py \
	tests/gpu/test_nvrtc.py::test_every_catalogue_entry \
	tests/service/cli tests/service/http/test_routes.py tests/service/http/test_uploads.py \
	tests/service/jobs/test_cluster.py tests/ulpgate/io tests/ulpgate/scanning \
	tests/ulpgate/schema tests/ulpgate/test_verdicts.py
# The PyTorch that the tests run on.
PINS ?= torch==2.13.0

.PHONY: run test test-lowest test-image lint benchmarks gpu-check

run: $(VENV)/.installed
	$(BIN)/ulpgate serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist loadfile -m 'not gpu and not image' $(ARGS)

# The tests that lean most on other libraries, with each at the lowest version that we declare.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n auto --dist loadfile -m 'not gpu' $(LOWEST_TESTS) \
		-W ignore::DeprecationWarning -W ignore::PendingDeprecationWarning

# With Docker where an engine answers, else with buildah and debootstrap, as root.
test-image: $(VENV)/.installed-dev
	PINS='$(PINS)' $(BIN)/pytest tests/test_image.py -m image

lint: $(VENV)/.installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.sweeps
	$(BIN)/python -m benchmarks.first_request
	$(BIN)/python -m benchmarks.search_rate
	$(BIN)/python -m benchmarks.row_search
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.comparisons
	$(BIN)/python -m benchmarks.tensor_cores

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
	$(BIN)/pip check
	touch $@ $(VENV)/.installed

$(LOWEST)/.installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt \
		--editable '.[cluster,kernels,onnx,test,torch]' $(PINS)
	touch $@
