# Each target first makes .venv and installs the project into it. `make test PYTHON=python3.12` picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

.PHONY: install demo test test-all lint bench gpu-check

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@

demo: install
	$(BIN)/cgbackend demo

test: install
	$(PYTEST) -m 'not slow'

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p cgbackend -p examples

bench: install
	mkdir -p bench/out
	$(BIN)/python -m pytest -q bench --benchmark-json bench/out/results.json --benchmark-quiet
	$(BIN)/python -m bench.report bench/out/results.json --plot bench/out/speed.svg

# Installs nothing, so that it works on a machine with no network.
gpu-check:
	$(PYTHON) -m bench.gpu_check
