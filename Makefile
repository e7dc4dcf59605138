PYTHON ?= python3
BIN := .venv/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS) --editable
# pip would compile on one core, and the libraries' own tests too. A few of their files are not meant to compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib src || true
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: run setup test test-all lint lint-workflows docs gpu-wheels gpu-check

run: .venv/.core
	$(BIN)/bench --config-name=llama_bnb backend.torch_dtype=float16

setup: .venv/.extras

test: lint
	$(PYTEST) -m "not slow"

# actionlint and llama-server are no Python packages. One that is not on PATH comes from conda-forge.
LINTERS := build/linters
LLAMA := build/llama
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
unless_found = $(if $(shell command -v $(2)),,$(1)/bin/$(2))

test-all: lint lint-workflows .venv/.llama-cpp $(call unless_found,$(LLAMA),llama-server)
	PATH="$$PATH:$(CURDIR)/$(LLAMA)/bin" $(PYTEST) --no-loadscope-reorder

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-workflows: $(call unless_found,$(LINTERS),actionlint)
	PATH="$$PATH:$(CURDIR)/$(LINTERS)/bin" actionlint .github/workflows/*.yml examples/workflows/*.yml

$(LINTERS)/bin/actionlint: PACKAGES := actionlint shellcheck
$(LLAMA)/bin/llama-server: PACKAGES := "llama.cpp=*=cpu*"
$(LINTERS)/bin/actionlint $(LLAMA)/bin/llama-server:
	@test -n "$(CONDA)" || { echo "Put $(@F) on PATH, or micromamba, mamba or conda to install it."; exit 1; }
	$(CONDA) create --quiet --yes --prefix "$(abspath $(@D)/..)" --override-channels --channel conda-forge $(PACKAGES)

docs: .venv/.core
	$(BIN)/python -m steadybench.views.reference > docs/options.md

# For a GPU machine with no network: fetch here, copy the checkout with wheels/, and check there.
GPU_PYTHON_VERSION ?= 3.12
GPU_PLATFORMS ?= manylinux2014_x86_64 manylinux_2_24_x86_64 manylinux_2_28_x86_64
GPU_SITE := build/gpu-site
FETCH = $(PYTHON) -m pip download --quiet --constraint constraints.txt --dest wheels --only-binary=:all: \
	--python-version $(GPU_PYTHON_VERSION) $(addprefix --platform ,$(GPU_PLATFORMS))

gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip wheel --quiet --wheel-dir wheels "antlr4-python3-runtime==4.9.*"
	$(FETCH) --find-links wheels hydra-core hydra-submitit-launcher "omegaconf<2.4" hypothesis msgspec \
		nvidia-ml-py psutil pytest rich
	$(FETCH) --no-deps bitsandbytes

gpu-check: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/$(GPU_SITE)
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA GPU is visible to torch.')"
	@test -d wheels || { echo "wheels/ is missing. Run 'make gpu-wheels' where there is a network."; exit 1; }
	rm -rf $(GPU_SITE)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $(GPU_SITE) wheels/*.whl
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest -m gpu tests/gpu --durations=5

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing steadybench into .venv; the first time takes a few minutes."
	$(INSTALL) .
	@$(COMPILE)
	@touch $@

# All but timm, whose torchvision must match the build of torch. Its test makes an environment of its own.
.venv/.extras: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing steadybench and its extras into .venv; the first time takes a few minutes."
	$(INSTALL) ".[dev,audio,deepspeed,diffusers,gguf,onnx,openvino,optuna,sentence-transformers,serving,slurm,torchao]"
	@$(COMPILE)
	@touch .venv/.core $@

.venv/.llama-cpp: .venv/.extras
	@echo "Compiling llama.cpp; the first time takes several minutes."
	$(INSTALL) ".[llama-cpp]"
	@touch $@
