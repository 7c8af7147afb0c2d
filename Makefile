PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest
# Workers for pytest; each test is single-threaded.
JOBS ?= 2
ARCH ?= sm_90
# Not `?=`: an OUT in the environment may change between commands, and gpu-check could not resume.
OUT = results/runs/gpu-check

.PHONY: run test test-cuda test-quick test-integration lint test-browser test-libraries test-models \
	test-published test-slurm compile-all test-install test-floor test-newest gpu-check \
	gpu-wheels test-gpu-check benchmark docs some-test

run: $(VENV)/.core
	@$(BIN)/tritonbench-attn $(ARGS)

# ARGS may pick tests in only some of the suite's three parts, so pytest's exit 5 ("no test was
# collected") is then allowed in each. `some-test` fails if ARGS picks none at all.
ALLOW_EMPTY = $(if $(ARGS),|| test $$? = 5)

some-test: $(VENV)/.dev
	$(if $(ARGS),$(PYTEST) --collect-only -qq -m 'not (integration or exhaustive)' $(ARGS))

test: test-cuda
	$(PYTEST) -n $(JOBS) --dist worksteal -m 'not (cuda or integration or exhaustive)' $(ARGS) \
		$(ALLOW_EMPTY)

# A virtual GPU takes over its process, so these tests have one of their own. So do those that
# give it a simulated clock.
test-cuda: some-test
	TEST_ARCH=$(ARCH) $(PYTEST) -n $(JOBS) --dist worksteal \
		-m 'cuda and not (clock or exhaustive)' $(ARGS) $(ALLOW_EMPTY)
	TEST_ARCH=$(ARCH) TEST_CLOCK=1 $(PYTEST) -n $(JOBS) --dist worksteal \
		-m 'clock and not exhaustive' $(ARGS) $(ALLOW_EMPTY)

test-quick: $(VENV)/.dev
	$(PYTEST) -n $(JOBS) --dist worksteal -m 'not slow and not cuda and not exhaustive' $(ARGS)

test-integration: $(VENV)/.dev
	$(PYTEST) -n $(JOBS) --dist worksteal -m 'integration and not exhaustive' $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m scripts.reference

# Needs chromium, chromedriver and actionlint on the PATH.
test-browser: $(VENV)/.dev
	$(PYTEST) -m exhaustive tests/report tests/action

test-libraries: $(VENV)/.dev
	scripts/install_test_libraries.sh $(BIN)/python heavy
	$(PYTEST) -m 'exhaustive and not cuda' tests/operators/backends
	TEST_ARCH=$(ARCH) $(PYTEST) -m 'exhaustive and cuda' tests/operators/backends

test-published: $(VENV)/.dev
	scripts/install_test_libraries.sh $(BIN)/python published
	$(PYTEST) -n $(JOBS) --dist worksteal -m exhaustive tests/published $(ARGS)

# Holds --model to real runs of shrunken models, and downloads GPT-2.
test-models: $(VENV)/.dev
	$(PYTEST) -n $(JOBS) --dist worksteal -m 'exhaustive or integration' tests/models tests/workloads/capturing $(ARGS)

# Needs a working sbatch; scripts/one_node_slurm.sh starts one.
test-slurm: $(VENV)/.dev
	$(PYTEST) -m exhaustive tests/bench

compile-all: $(VENV)/.dev
	$(PYTEST) -n $(JOBS) -m exhaustive tests/operators/kernels

test-install: $(VENV)/.dev
	$(PYTEST) -n $(JOBS) -m exhaustive tests/install

test-floor:
	scripts/test_versions.sh .venv-floor $(or $(FLOOR_PYTHON),python3.12) \
		'torch==2.11.*' triton==3.6.0 'numpy==2.5.*'

test-newest:
	scripts/test_versions.sh .venv-newest $(PYTHON) --upgrade torch

# Installs nothing: $(PYTHON) must have pytest, and the core dependencies or their gpu-wheels.
gpu-check:
	$(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON)) -m scripts.gpu_check $(OUT) $(ARGS)

# Downloads what GPU images lack, for each Python that they may have.
gpu-wheels: $(VENV)/.dev
	for python in 3.11 3.12 3.13 3.14; do $(BIN)/pip download --quiet --no-deps --dest wheels \
		--only-binary :all: --python-version $$python --constraint constraints.txt msgspec || exit; done

# Rehearses gpu-check with only what a GPU image has, and those wheels.
test-gpu-check: gpu-wheels
	$(BIN)/python -m scripts.bare_environment $(VENV)/bare
	$(VENV)/bare/bin/python -m scripts.gpu_check "$$(mktemp -d)" --minutes 30

benchmark: $(VENV)/.dev
	for script in benchmarks/*.py; do $(BIN)/python $$script || status=1; done; exit $${status:-0}

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[report]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt scripts/install_test_libraries.sh
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	scripts/install_test_libraries.sh $(BIN)/python
	touch $@ $(VENV)/.core
