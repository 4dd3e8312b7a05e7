# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long lint examples torch docs packaging bench clean

demo: $(VENV)/has-data
	$(BIN)/mfshrink demo

PYTEST := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2
# The tests of clusters, other interpreters, the command and devices, and the random problems.
LONG := tests/cluster tests/test_processes.py tests/saving/test_conversion.py tests/cli
LONG += tests/devices tests/models/families/test_classifiers.py tests/test_differential.py

test: $(VENV)/has-test
	$(PYTEST) $(addprefix --ignore=,$(LONG)) $(ARGS)

test-long: $(VENV)/has-test
	$(PYTEST) $(LONG) $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

examples: $(VENV)/has-test
	$(BIN)/python -m pytest -q .ci/examples.py $(ARGS)

# PyTorch is in no extra, since most of its builds take gigabytes. Its tests skip without it.
TORCH ?= torch==2.13.0
torch: $(VENV)/has-test
	$(BIN)/python -m pip install -qq "$(TORCH)"
	$(BIN)/python -m pytest -q tests/devices .ci/examples.py tests/cluster/test_probes.py -k "torch or devices-python" $(ARGS)

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

packaging: $(VENV)/has-dev
	bash .ci/packaging $(BIN)

# For example: make bench ARGS="scaling.ridge --help"
bench: $(VENV)/has-bench
	$(BIN)/python -m $(ARGS)

clean:
	rm -rf .venv .venv-* site dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -qq --editable ".[$*]"
	touch $@
