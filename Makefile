# Each target makes the virtual environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
GPU_PYTHON ?= python3.12
GPU_WHEELS ?= build/gpu-wheels
OUT ?= build/gpu-check
FIRST ?= 0

ACTIVATE = . $(VENV)/bin/activate
PYTEST = python -m pytest -q -n $(WORKERS) $(PYTEST_ARGS)
# Where the simulator cannot run, each GPU test skips with the reason, or fails if SYMGRAPH_REQUIRE_GPU is set.
SIMULATOR = $$(tests/cudasim/run --check >&2 && echo tests/cudasim/run)
CAMPAIGN = $(ACTIVATE) && PYTHONPATH=tests python -m campaign --first $(FIRST)

.PHONY: demo docs test test-cpu test-cuda test-slow bench suites gpu-wheels gpu-check campaign sanitize lint dev
.NOTPARALLEL:  # the targets share one environment

demo: $(VENV)/installed-demo
	$(ACTIVATE) && python examples/digits.py

# The manual as a site. It needs no server and no network: open build/site/index.html.
docs: dev
	$(ACTIVATE) && NO_MKDOCS_2_WARNING=1 mkdocs build

test: test-cpu test-cuda

test-cpu: dev
	$(ACTIVATE) && $(PYTEST) -m "not cuda and not slow"

test-cuda: dev
	$(ACTIVATE) && $(SIMULATOR) $(PYTEST) -m "cuda and not slow"

# Outside CI: the largest variants of a few tests.
test-slow: dev
	$(ACTIVATE) && $(SIMULATOR) $(PYTEST) -m slow

# Online, and with no need of a GPU: PyCUDA as wheels. GPU_PYTHON must be the version that the GPU machine has.
# GPU_NVRTC=1 adds the compiler, for a machine that has neither NVRTC nor nvcc.
gpu-wheels:
	$(PYTHON) tests/gpu/prepare_wheels.py "$(GPU_WHEELS)" --python "$(GPU_PYTHON)" $(if $(GPU_NVRTC),--nvrtc)

# On a real GPU, offline, with the packages that PYTHON has. It leaves one archive in the folder OUT.
# STAGES=correctness, sanitizers, benchmark and layers each take under ten minutes: see docs/gpu.md.
gpu-check:
	exec env $(PYTHON) tests/gpu/check_hardware.py "$(GPU_WHEELS)" $(STAGES) --out "$(OUT)"

# Online, and outside CI: Lasagne's and Keras's own tests, from their source releases, and models on PyMC3.
# LASAGNE_MASTER names a checkout of Lasagne, whose tests then run too.
suites: $(VENV)/installed-suites build/suites/Lasagne-0.1.tar.gz build/suites/Keras-2.2.4.tar.gz \
		build/suites/pymc3-3.11.6 build/suites/pymc3-3.8
	$(ACTIVATE) && python tests/compat/suites.py lasagne build/suites/Lasagne-0.1.tar.gz
	$(ACTIVATE) && python tests/compat/suites.py keras build/suites/Keras-2.2.4.tar.gz
	$(if $(LASAGNE_MASTER),$(ACTIVATE) && python tests/compat/suites.py lasagne "$(LASAGNE_MASTER)")
	$(ACTIVATE) && PYTHONPATH=build/suites/pymc3-3.11.6 symgraph run tests/compat/pymc3_models.py
	$(ACTIVATE) && PYTHONPATH=build/suites/pymc3-3.8 symgraph run tests/compat/pymc3_models.py

build/suites/pymc3-%: | $(VENV)/bin/activate
	$(ACTIVATE) && python -m pip install --quiet --no-deps --target $@ pymc3==$*

build/suites/%.tar.gz: | $(VENV)/bin/activate
	$(ACTIVATE) && python -m pip download --quiet --no-deps --no-binary Lasagne,Keras --dest $(@D) $(subst -,==,$*)

# Random programs against the truth and against NumPy: see tests/campaign/README.md. FIRST is the first seed.
campaign: dev
	$(CAMPAIGN) --jobs $(WORKERS) all
	$(ACTIVATE) && if tests/cudasim/run --check; then SYMGRAPH_FLAGS=device=cuda PYTHONPATH=tests \
		tests/cudasim/run python -m campaign values --first $(FIRST) --graphs 200; fi

# Generated C under AddressSanitizer and UBSan. It needs gcc on Linux.
sanitize: dev
	$(ACTIVATE) && tests/campaign/sanitized python -m pytest -q -s -p campaign.sanitizing -m "not cuda" \
		tests/backends/test_random_graphs.py tests/campaign -k "not is_found"

# Online, and outside CI: the tables in docs/performance.md. An hour or two, and longer the first time,
# since torch.compile takes a minute or more for each model until its cache is filled.
bench: export TORCHINDUCTOR_CACHE_DIR ?= $(CURDIR)/build/bench/cache/inductor
bench: export JAX_COMPILATION_CACHE_DIR ?= $(CURDIR)/build/bench/cache/jax
bench: $(VENV)/installed-bench build/torchvision
	mkdir -p build/bench
	$(ACTIVATE) && python -m compileall -q symgraph  # pip did the same for the peers
	$(ACTIVATE) && python benchmarks/run.py --module models --json build/bench/models.json
	$(ACTIVATE) && python benchmarks/run.py --module more_models --json build/bench/more_models.json
	$(ACTIVATE) && python benchmarks/attention_memory.py && python benchmarks/half.py
	$(ACTIVATE) && python benchmarks/run.py -e symgraph,symgraph+guard,pytensor,torch,inductor,jax --json build/bench/main.json
	$(ACTIVATE) && python benchmarks/run.py -e symgraph,torch,jax --module other_workloads --json build/bench/other.json
	$(ACTIVATE) && python benchmarks/run.py -e symgraph,jax --cold
	$(ACTIVATE) && python benchmarks/run.py -e symgraph,jax --cold --module models
	$(ACTIVATE) && python benchmarks/run.py -e symgraph,jax --cold --module more_models
	$(ACTIVATE) && python benchmarks/overheads.py && python benchmarks/guard.py
	$(ACTIVATE) && python benchmarks/transformations.py && python benchmarks/functions.py
	$(ACTIVATE) && python benchmarks/torch_backend.py --batch 4 --length 64 --steps 5
	$(ACTIVATE) && python benchmarks/pymc_models.py
	$(ACTIVATE) && python benchmarks/plot.py build/bench/performance.png $(patsubst %,build/bench/%.json,models more_models main other)

# Only its ResNet's source is used. It stays off the path, since its compiled part does not load beside every PyTorch.
build/torchvision: | $(VENV)/bin/activate
	$(ACTIVATE) && python -m pip install --quiet --no-deps --target $@ "torchvision==0.28.*"

lint: dev
	$(ACTIVATE) && ruff check . && ruff format --check . && mypy && lint-imports

# Hundreds of tests start Python. Where it may not write bytecode, each would spend a second compiling the package.
dev: $(VENV)/installed-dev
	$(ACTIVATE) && python -m compileall -q symgraph

$(VENV)/bin/activate:
	$(PYTHON) -m venv $(VENV)

# The package with one of its extras. It is installed again when its C extension changes.
$(VENV)/installed-%: pyproject.toml $(wildcard setup.py symgraph/backends/c/native/*.[ch]) | $(VENV)/bin/activate
	$(ACTIVATE) && python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
