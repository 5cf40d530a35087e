# Each target installs what it needs into .venv. Needs Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PADDLE2 := $(VENV)/paddle2
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: demo test lint clean

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/classify_digits.py

# Many tests start a Python of their own, which the bytecode spares a second. There is a worker for
# each core already, so more threads would only wait for each other.
test: $(VENV)/.installed-test $(PADDLE2)/.installed
	$(BIN)/python -m compileall -q ipu_bridge
	OMP_NUM_THREADS=1 PADDLE2_PYTHON=$(abspath $(PADDLE2))/bin/python \
		$(BIN)/python -m pytest -q -n auto $(TEST_FLAGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf $(VENV) build dist *.egg-info ipu_bridge/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

# Only Paddle 2 writes every operator in the legacy format, and it cannot live beside Paddle 3.
$(PADDLE2)/.installed: | $(BIN)/python
	$(PYTHON) -m venv $(PADDLE2)
	$(PADDLE2)/bin/python -m pip install --quiet --disable-pip-version-check \
		paddlepaddle==2.6.2 setuptools "numpy<2"
	touch $@
