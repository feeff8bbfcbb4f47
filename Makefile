PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all test-gpu lint

demo: $(VENV)/.installed
	$(BIN)/grpo-lite train quickstart

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

# The slow tier downloads two small models.
test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.gpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=kernels $(BIN)/lint-imports --no-cache

# The version that the tests run on in CI. We call some of torch's private operators, so not just the newest.
TORCH ?= torch==2.13.0

# --no-compile leaves Python to compile only the few modules that it imports.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-compile -e ".[dev]"
	touch $@
