# Override on the command line, as in: make demo TORCH=torch==2.14.1 PYTHON=python3.12
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
DEVICE ?= cpu
JOBS ?= 2

BIN := $(VENV)/bin
# Named for the choice of torch, so that another choice installs again.
BASE := $(VENV)/.torch-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)
# An isolated build of fairseq would download a second torch. But 0.12.2, which Python 3.10 gets,
# builds only where it cannot see torch.
ISOLATION = $(if $(findstring 3.10.,$(shell $(BIN)/python --version)),,--no-build-isolation)
INSTALL = $(BIN)/pip install $(ISOLATION) --editable
# Workers take whole files, in the order that tests/conftest.py sets.
PYTEST = $(BIN)/pytest --device $(DEVICE) --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-fast lint benchmark

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/selfkd demo

test: $(VENV)/.extra-test
	$(PYTEST)

test-fast: $(VENV)/.extra-test
	$(PYTEST) tests/integration/test_stored_formats.py tests/unit

# mypy's result depends on the types of the optional libraries, which the test extra installs.
lint: $(VENV)/.extra-lint $(VENV)/.extra-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck --external-sources --check-sourced examples/*/run.sh

benchmark: $(VENV)/.extra-benchmark
	$(BIN)/python benchmarks/run.py --device $(DEVICE)

$(BASE):
	$(PYTHON) -c 'import sys; (3, 10) <= sys.version_info < (3, 13) or sys.exit("fairseq needs Python 3.10 to 3.12: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)' 'setuptools>=70.1' wheel cython numpy
	rm -f $(VENV)/.torch-*
	touch $@

$(VENV)/.installed: $(BASE) setup.py
	$(INSTALL) .
	touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(INSTALL) '.[$*]'
	touch $@
