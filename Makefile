# Every target sets up what it needs, in a virtual environment of its own.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
BUILD_REQUIREMENTS := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
OLDEST_REQUIREMENTS := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")

SANITIZED := sh tests/safety/sanitized.sh
DEBUG_TESTS ?= tests/ops tests/passes tests/test_standard.py tests/api/test_feeds.py \
	tests/api/test_wire.py tests/safety/test_aliasing.py tests/safety/test_model_files.py \
	tests/safety/test_limits.py tests/safety/test_process.py tests/safety/test_fuzz.py
FREE_THREADED := $(CURDIR)/build/free-threaded
C_FILES = $(shell find kernels tests -name '*.[ch]')

export ORT_DISABLE_TELEMETRY := 1

.PHONY: help build demo test test-targets test-debug test-oldest test-windows test-arm \
	test-free-threaded fuzz index lint format bench dist dist-macos clean
.NOTPARALLEL:

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 20

build: $(VENV)/.installed ## Compile the kernels that have changed
	@ln -sfn ../kernels ortpy/_kernels
	@$(BIN)/python setup.py --quiet build_ext --inplace

demo: build ## Classify handwritten digits with a small built-in model
	@$(BIN)/ortpy demo

test: build $(VENV)/.extra-test ## Run the tests
	$(BIN)/python -m pytest -q

test-targets: build $(VENV)/.extra-test ## Test the micro-kernels of each instruction set, and NEON under qemu
	ORTPY_REQUIRE_NEON=1 $(BIN)/python -m pytest -q tests/targets/test_micro_kernels.py

test-debug: build $(VENV)/.extra-test ## Run the tests and real models under sanitizers
	ORTPY_ISA=$$($(BIN)/python -c 'from ortpy._kernels.runtime.core import ISA; print(ISA)') \
		ORTPY_DEBUG=1 $(BIN)/python setup.py --quiet build --build-lib build/debug/lib
	PYTHONPATH=tests:benchmarks $(BIN)/python -m safety.real_models save build/debug/answers.npz
	$(SANITIZED) $(BIN)/python -m safety.real_models compare build/debug/answers.npz
	$(SANITIZED) $(BIN)/python -m pytest -q --capture=sys $(DEBUG_TESTS)

# The old releases go in a folder ahead of the environment's own, so nothing is compiled again.
test-oldest: build $(VENV)/.extra-test ## Test beside the oldest dependencies that are declared (Python 3.11)
	@rm -rf build/oldest && mkdir -p build/oldest
	@$(BIN)/python -c '$(OLDEST_REQUIREMENTS)' | sed 's/>=/==/' > build/oldest/requirements.txt
	$(INSTALL) --target build/oldest --only-binary :all: --no-warn-conflicts \
		--requirement build/oldest/requirements.txt
	PYTHONPATH=build/oldest $(BIN)/python -m pytest -q tests/api/test_dependencies.py \
		tests/test_reference_models.py::test_answer_matches_onnxruntime

# CROSS=--quick builds and tests less, in a few minutes.
test-windows: build $(VENV)/.extra-test $(VENV)/.extra-cross ## Build the Windows wheel, and test it under wine
	$(BIN)/python tools/cross.py windows $(CROSS)

test-arm: build $(VENV)/.extra-test ## Build the Linux aarch64 wheel, and test it under qemu
	$(BIN)/python tools/cross.py arm $(CROSS)

test-free-threaded: ## Run the thread tests on a Python without the GIL, from conda-forge
	test -d $(FREE_THREADED) || micromamba create -qy -p $(FREE_THREADED) -c conda-forge python-freethreading pip
	$(FREE_THREADED)/bin/python -m pip install --quiet . pytest
	PYTHONSAFEPATH=1 $(FREE_THREADED)/bin/python -m pytest -p targets.without_peers @tests/targets/selections/threads.txt

fuzz: build build/fuzz/seeds.pickle ## Load and run 200,000 damaged models
	PYTHONPATH=tests $(BIN)/python -m fuzz --recorded build/fuzz/seeds.pickle $(FUZZ)

index: build ## Write the indexes of operators and kernels, and docs/operators.md
	$(BIN)/python tools/write_indexes.py
	$(BIN)/python docs/list_operators.py

lint: build $(VENV)/.extra-lint ## Run the linters and the type checker
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint kernels/*/*.pyx kernels/*/*.pxd
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest ortpy._kernels --mypy-config-file pyproject.toml \
		--ignore-missing-stub --ignore-disjoint-bases

format: $(VENV)/.extra-lint ## Format the Python and C files
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

# Without -P, our kernels folder would hide the package of that name that transformers needs.
bench: build $(VENV)/.extra-bench ## Race onnxruntime and OpenVINO; BENCH takes pytest's options
	$(BIN)/python -P -m pytest -q -rfEs benchmarks --benchmark-quiet $(BENCH)

dist: $(VENV)/.requirements ## Build an sdist, and a wheel from it, in dist/
	$(INSTALL) build
	$(BIN)/python -m build

dist-macos: $(VENV)/.extra-cross ## Compile and link the wheel for Apple's arm64, in dist/
	$(BIN)/python tools/cross.py macos $(CROSS)

clean: ## Remove the virtual environment and all that was built
	rm -rf $(VENV) build dist *.egg-info kernels/*/*.so ortpy/_kernels

build/fuzz/seeds.pickle: $(wildcard tests/ops/*.py tests/ops/*/*.py tests/passes/*.py) $(VENV)/.extra-test
	@mkdir -p $(@D)
	PYTHONPATH=tests $(BIN)/python -m pytest -q -p fuzz.seeds --record-seeds $@ tests/ops tests/passes

$(VENV)/.requirements: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"ortpy needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -c '$(BUILD_REQUIREMENTS)' > $@.txt
	$(INSTALL) --requirement $@.txt
	@touch $@

$(VENV)/.installed: $(VENV)/.requirements
	@echo "Compiling the kernels. The first time, this takes a few minutes."
	$(INSTALL) --no-build-isolation --editable .
	@touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(INSTALL) --no-build-isolation --editable '.[$*]'
	@touch $@
