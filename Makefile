# Each target first makes what it needs in $(VENV).

PYTHON ?= python3
VENV ?= .venv
# Anything that pip accepts, as in: make test TORCH=torch
TORCH ?= torch==2.13.0

BIN := $(abspath $(VENV))/bin
LOCAL := $(BIN)/python docs/examples/local_ray.py $(BIN)/python
IN_PARALLEL := $(LOCAL) -m pytest -n 2 --dist worksteal
GPU_PYTHON := $(or $(CUDA_PYTHON),$(BIN)/python)
ON_GPU := COLD_WORKERS=1 PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) docs/examples/local_ray.py $(GPU_PYTHON)
FETCH := $(BIN)/hf download --include '*.json' --include '*.txt' --include model.safetensors
# Collecting the others would need packages that a bare machine lacks.
CUDA_TESTS := $(shell grep -rlE 'mark\.cuda|def test.*\bdevice\b' tests --include 'test_*.py')

.PHONY: demo test test-slow test-long test-all integrations matrix cuda lint docs bench clean
.SECONDARY:

demo: $(VENV)/.demo
	$(LOCAL) docs/examples/continual_learning.py

# Two processes that each spin a thread for every core take several times as long.
test test-slow test-long: export OMP_NUM_THREADS = 1
# The tests start hundreds of processes, and each would compile the library anew.
test test-slow test-long: export PYTHONDONTWRITEBYTECODE =

test: WHICH = not slow and not long
test-slow: WHICH = slow and not long
test-long: WHICH = long
test test-slow test-long: $(VENV)/.test
	$(IN_PARALLEL) -m "$(WHICH) and not integration and not cuda"
	$(IN_PARALLEL) -m "$(WHICH) and not integration and cuda" --simulated-cuda $(CUDA_TESTS)

test-all: test test-slow test-long

# The tests run without a network, so the models are fetched first.
integrations: $(VENV)/.integrations
	$(FETCH) distilbert/distilbert-base-uncased
	$(FETCH) distilbert/distilgpt2
	HF_HUB_OFFLINE=1 $(LOCAL) -m pytest -m integration
	HF_HUB_OFFLINE=1 $(LOCAL) benchmarks/run.py libraries

matrix:
	TORCH='$(TORCH)' .ci/matrix $(ONLY)

# CUDA_PYTHON names an interpreter that has all that is needed. Nothing is then installed.
cuda: $(if $(CUDA_PYTHON),,$(VENV)/.test)
	$(ON_GPU) benchmarks/run.py on_gpu
	$(ON_GPU) docs/examples/continual_learning.py cuda
	$(ON_GPU) -m pytest -m cuda $(CUDA_TESTS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict --config-file .mkdocs.yml

bench: $(VENV)/.bench
	$(FETCH) distilbert/distilgpt2
	HF_HUB_OFFLINE=1 $(LOCAL) benchmarks/run.py $(ONLY)

clean:
	rm -rf $(VENV) build dist

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

# The stem is an extra in pyproject.toml.
$(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
