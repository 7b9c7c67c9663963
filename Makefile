# Each target first makes .venv and installs the project into it. `make test PYTHON=python3.12` picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN := OMP_NUM_THREADS=1 $(BIN)/python
PYTEST := -m pytest -q -n 2 --dist worksteal
TESTS ?= tests
# Tests start many interpreters, and each would compile torch's modules anew.
unexport PYTHONDONTWRITEBYTECODE

# Fast tests from every layer. test_conformance.py goes through Inductor, and the last one through `enable`.
QUICK := tests/dispatch/test_config.py tests/dispatch/test_modes.py tests/dispatch/test_sizes.py \
	tests/kernels/test_decode.py tests/kernels/test_paged.py tests/passes/test_padding_rules.py \
	tests/replay/test_conformance.py tests/runner/test_runner.py tests/faults/test_hazards.py \
	tests/dropin/test_backend.py::test_each_mode tests/test_docs.py::test_links \
	tests/models/test_enable.py::test_later_calls_replay_the_first_call_s_graph

.PHONY: install demo quick test test-all test-cuda lint bench bench-all gpu-check

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@

demo: install
	$(BIN)/cgbackend demo

quick: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(RUN) $(PYTEST) -m 'not slow' $(QUICK)

test: install
	$(RUN) $(PYTEST) -m 'not slow'

test-all: install
	$(RUN) $(PYTEST)

# The CUDA tests, on a simulated GPU: see docs/cuda.md. Real weights are slow there, so hub tests are left to a GPU.
test-cuda: install
	$(RUN) -m tests.simgpu $(PYTEST) -k 'cuda or simgpu' -m 'not slow and not hub' $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p cgbackend -p examples

bench bench-all: install
	mkdir -p bench/out
	$(BIN)/python -m pytest -q bench $(if $(filter bench,$@),-m 'not slow') --benchmark-json bench/out/results.json --benchmark-quiet
	$(BIN)/python -m bench.report bench/out/results.json --plot bench/out/speed.svg

# Installs nothing, so that it works on a machine with no network. PARTS=first runs one part, and OUT= names a folder.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(PARTS) $(if $(OUT),--out "$(OUT)")
