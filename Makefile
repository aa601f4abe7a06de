# The tests need the version in .python-version. The demo also runs on a later one.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA plugin is large and warns where there is no card, so it is kept apart.
GPU_VENV ?= .venv-gpu

.PHONY: demo test lint gpu-check

demo: $(VENV)/.demo
	$(BIN)/jaxsmo demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(GPU_VENV)/.compiler
	$(GPU_VENV)/bin/python -m pytest -q --confcutdir tests/gpu tests/gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[plot]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(GPU_VENV)/.compiler: pyproject.toml
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install -q -e ".[gpu-compiler]" pytest
	touch $@
