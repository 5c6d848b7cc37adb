# Each target makes the virtual environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
GPU_PYTHON ?= python3.12
GPU_WHEELS ?= build/gpu-wheels

ACTIVATE = . $(VENV)/bin/activate
PYTEST = python -m pytest -q -n $(WORKERS) $(PYTEST_ARGS)

.PHONY: demo test test-cpu test-cuda suites gpu-wheels gpu-check lint dev
.NOTPARALLEL:  # the targets share one environment

demo: $(VENV)/installed-demo
	$(ACTIVATE) && python examples/digits.py

test: test-cpu test-cuda

test-cpu: dev
	$(ACTIVATE) && $(PYTEST) -m "not cuda"

# Where the simulator cannot run, each test skips with the reason, or fails if SYMGRAPH_REQUIRE_GPU is set.
test-cuda: dev
	$(ACTIVATE) && if tests/cudasim/run --check; then tests/cudasim/run $(PYTEST) -m cuda; else $(PYTEST) -m cuda; fi

# Online, and with no need of a GPU: PyCUDA as wheels. GPU_PYTHON must be the version that the GPU machine has.
gpu-wheels:
	$(GPU_PYTHON) tests/gpu/prepare_wheels.py $(GPU_WHEELS)

# On a real GPU, offline, with the packages that PYTHON has: the tests, compute-sanitizer and the benchmark.
gpu-check:
	$(PYTHON) tests/gpu/check_hardware.py $(GPU_WHEELS) $(STAGES)

# Online, and outside CI: Lasagne's and Keras's own tests, from their source releases.
suites: $(VENV)/installed-suites build/suites/Lasagne-0.1.tar.gz build/suites/Keras-2.2.4.tar.gz
	$(ACTIVATE) && python tests/compat/suites.py lasagne build/suites/Lasagne-0.1.tar.gz
	$(ACTIVATE) && python tests/compat/suites.py keras build/suites/Keras-2.2.4.tar.gz

build/suites/%.tar.gz: | $(VENV)/bin/activate
	$(ACTIVATE) && python -m pip download --quiet --no-deps --no-binary Lasagne,Keras --dest $(@D) $(subst -,==,$*)

lint: dev
	$(ACTIVATE) && ruff check . && ruff format --check . && mypy && lint-imports

dev: $(VENV)/installed-dev

$(VENV)/bin/activate:
	$(PYTHON) -m venv $(VENV)

# The package with one of its extras. It is installed again when its C extension changes.
$(VENV)/installed-%: pyproject.toml $(wildcard setup.py symgraph/backends/c/native/*.[ch]) | $(VENV)/bin/activate
	$(ACTIVATE) && python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
