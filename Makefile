# Each target makes its own environment. PYTHON=python3 uses that interpreter as it is instead.
# ARGS are passed on, as in: make test ARGS=--require-gpu

DRIVER_CUDA := $(shell python3 -c 'import ctypes as c; v = c.c_int(); c.CDLL("libcuda.so.1").cuDriverGetVersion(c.byref(v)); print(v.value // 1000)' 2>/dev/null)
# With no driver, the tests still load cuBLASLt and compile the kernels.
CUDA ?= $(if $(filter-out 0 11 12,$(DRIVER_CUDA)),cu13,cu12)
VENV := .venv-$(CUDA)
# torch's default wheels are for CUDA 13, which a CUDA 12 driver cannot run.
TORCH ?= $(if $(filter 12,$(DRIVER_CUDA)),'torch>=2.11' --index-url https://download.pytorch.org/whl/cu128,torch==2.13.0)
PYTEST := -m pytest --numprocesses=logical --maxprocesses=14 --dist=worksteal

ifdef PYTHON
RUN := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
else
RUN := $(VENV)/bin/python
demo: $(VENV)/$(if $(DRIVER_CUDA),with-cuda,base)
lint sanitize fuzz: $(VENV)/with-tools
lint test test-all test-emulated stress: $(VENV)/with-models
bench: $(VENV)/with-peers
endif

.PHONY: demo test test-all test-emulated test-oldest test-oldest-torch test-newest lint bench sanitize fuzz stress
.DEFAULT_GOAL := demo

demo:
	$(RUN) examples/demo.py $(ARGS)

test:
	$(RUN) $(PYTEST) -m "not slow and not hub" $(ARGS)

# Also compiles every kernel for five architectures, and downloads models from the Hugging Face hub.
test-all:
	$(RUN) $(PYTEST) $(ARGS)

# On a Hopper GPU, the GPU tests and the fuzzers with the code of each of these architectures.
EMULATED ?= 80 89 120
test-emulated:
	set -e; for gpu in $(EMULATED); do export EMULATED_GPU=$$gpu; \
	  $(RUN) $(PYTEST) -m "gpu and not hub" --require-gpu $(ARGS); \
	  for kind in "" --layers --experts --lists --mma; do $(RUN) -m tests.fuzz.products $$kind --seconds 60; done; \
	  $(RUN) -m tests.fuzz.generating --seconds 30; \
	done

# The oldest libraries that pyproject.toml admits, without torch.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) $(ARGS)

# The oldest torch and transformers that pyproject.toml admits.
test-oldest-torch: .venv-oldest-torch/ready
	.venv-oldest-torch/bin/python $(PYTEST) -m "not hub" tests/torch tests/transformers tests/test_released.py $(ARGS)

# The binding against the newest cuBLASLt and its header.
test-newest: .venv-newest/ready
	.venv-newest/bin/python -m pytest tests/binding $(ARGS)

lint:
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'import clang_format; clang_format.clang_format()' --dry-run --Werror kernels/*/* benchmarks/*/*.cu

# Needs compute-sanitizer, from the CUDA toolkit.
sanitize:
	$(RUN) -m tests.fuzz.sanitize $(ARGS)

fuzz:
	$(RUN) -m tests.fuzz.products $(ARGS)

# The last two fill the GPU's memory, so nothing else may be using it.
stress:
	$(RUN) -m tests.fuzz.readers $(ARGS)
	$(RUN) -m tests.fuzz.stress
	$(RUN) -m tests.fuzz.stress_converting

bench:
	$(RUN) -m benchmarks $(ARGS)

$(VENV)/base: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/with-cuda: EXTRAS = $(CUDA)
$(VENV)/with-tools: EXTRAS = $(CUDA),test,lint
$(VENV)/with-peers: EXTRAS = $(CUDA),bench
$(VENV)/with-peers: $(VENV)/with-torch
$(VENV)/with-cuda $(VENV)/with-tools $(VENV)/with-peers: $(VENV)/base
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

$(VENV)/with-torch: $(VENV)/base
	$(VENV)/bin/python -m pip install --quiet $(TORCH)
	touch $@

# Our extras come after torch, so that theirs are the CUDA packages that stay.
$(VENV)/with-models: $(VENV)/with-torch
	$(VENV)/bin/python -m pip install --quiet transformers==5.27.1 accelerate peft compressed-tensors diffusers trl
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(CUDA),test]'
	touch $@

.venv-oldest/ready: pyproject.toml .ci/oldest.txt
	python3 -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint .ci/oldest.txt --editable '.[cu12,test]'
	touch $@

.venv-oldest-torch/ready: pyproject.toml
	python3 -m venv .venv-oldest-torch
	.venv-oldest-torch/bin/python -m pip install --quiet torch==2.11.0 transformers==5.17.0 peft --editable '.[cu13,transformers,test]'
	touch $@

.venv-newest/ready: pyproject.toml
	python3 -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --editable '.[cu13]' pytest
	touch $@
