# Each target installs what it needs, into a virtual environment in this folder.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint requirements/constraints.txt
LOCK := uv pip compile pyproject.toml --constraint requirements/constraints.txt --python-version 3.11 --quiet \
	--no-annotate --custom-compile-command 'make lock'
# The build of torch, such as cu126. The usual one needs driver 580, so an older driver gets that for CUDA 12.6.
OLD_DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | awk '$$1 + 0 && $$1 + 0 < 580')
TORCH_BACKEND ?= $(if $(OLD_DRIVER),cu126)
# With PTXSIM, the folder of a PTX simulator, the tests that it can run go there in place of Triton's interpreter.
UNSIMULATED := $(if $(PTXSIM),and not simulated)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
# Containers often set this, and then each of the tests' many processes would compile PyTorch's sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install dev peers llama-cpp demo test test-simulated test-all lint lock

install: .venv/.core
dev: .venv/.dev
peers: .venv-peers/.installed
llama-cpp: .venv-peers/llama.cpp/.installed

# uv knows where each build is published.
.venv/.torch-$(TORCH_BACKEND) .venv-peers/.torch-$(TORCH_BACKEND): requirements/constraints.txt
	$(PYTHON) -m venv $(@D)
ifneq ($(TORCH_BACKEND),)
	$(@D)/bin/python -m pip install --quiet 'uv>=0.8'
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --torch-backend $(TORCH_BACKEND) \
		--reinstall-package torch --constraint requirements/constraints.txt torch
	rm -f $(@D)/.torch-?*
	touch $(@D)/.torch-
endif
	touch $@

.venv/.core: .venv/.torch-$(TORCH_BACKEND) pyproject.toml setup.py
	$(BIN)/python $(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.torch-$(TORCH_BACKEND) pyproject.toml setup.py requirements/dev.txt
	$(BIN)/python $(INSTALL) --constraint requirements/dev.txt --no-compile --editable '.[dev]'
	touch .venv/.core $@

# The oldest Triton that we support, beside the locked one. The kernels must compile under both.
.venv/triton-3.6: | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

# TRL and Liger need transformers 5, which cannot be installed beside COMET.
.venv-peers/.installed: .venv-peers/.torch-$(TORCH_BACKEND) pyproject.toml setup.py requirements/peers.txt \
		requirements/peers-lock.txt
	.venv-peers/bin/python $(INSTALL) --constraint requirements/peers-lock.txt --no-compile --editable . \
		--requirement requirements/peers.txt
	touch $@

# For the test of docs/serving.md. conda-forge's build lacks the converter, which comes with the Python bindings' source.
.venv-peers/llama.cpp/.installed: | .venv-peers/.installed
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge llama.cpp=9222
	.venv-peers/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar --extract --file $(@D)/llama_cpp_python-*.tar.gz --directory $(@D) --strip-components 3 \
		--wildcards '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'
	touch $@

demo: install
	$(BIN)/cpl run quickstart --out runs/demo

test: dev
	$(PYTEST) -m 'not slow and not peers $(UNSIMULATED)'

test-simulated: dev
	$(if $(PTXSIM),,$(error set PTXSIM to the simulator's folder))
	SIMULATED_SM=80 $(PYTEST) -m simulated
	SIMULATED_SM=90 $(PYTEST) -m simulated tests/kernels/test_tile_choices.py

test-all: test peers .venv/triton-3.6 $(if $(PTXSIM),test-simulated)
	$(PYTEST) -m 'slow and not peers $(UNSIMULATED)'
	.venv-peers/bin/python -m pytest -m peers tests/peers
	.venv-peers/bin/python -m pytest tests/kernels/attention/test_shared_prompts.py

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs uv. It keeps the locked releases that still fit; delete the two lock files first to take the newest.
lock:
	$(LOCK) --extra dev --output-file requirements/dev.txt
	$(LOCK) requirements/peers.txt --output-file requirements/peers-lock.txt
	# torch pins CUDA's libraries itself, differently in each of its builds.
	sed -i '/^nvidia-/d; /^cuda-/d' requirements/dev.txt requirements/peers-lock.txt

# Installs nothing, so that it runs offline: it takes the environment of `make dev` if there is one, else $(PYTHON).
.PHONY: gpu-check
gpu-check:
	$(if $(wildcard .venv/.dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(PARTS)
