PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest

.PHONY: run test test-all lint docs

run: .venv/.core
	$(BIN)/bench --config-name=llama_bnb backend.torch_dtype=float16

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.core
	$(BIN)/python -m steadybench.render.reference > docs/options.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing steadybench into .venv; the first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.extras: .venv/.core
	$(INSTALL) ".[dev,deepspeed,slurm,torchao]"
	@touch $@
