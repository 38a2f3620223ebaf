PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs')
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test lint bench build constraints

demo: build
	$(BIN)/gold train --config examples/demo/config.yaml
	$(BIN)/python examples/demo/chat.py runs/demo

test: lint
	cargo test --locked --quiet
	$(BIN)/pytest --quiet

lint: build
	cargo fmt --check
	cargo clippy --locked --quiet --all-targets --features python -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest gold._core --mypy-config-file pyproject.toml

bench: build
	$(BIN)/python benches/speed.py
	cargo bench --locked --bench core

build: $(VENV)/built

$(VENV)/built: $(VENV)/installed $(RUST_SOURCES)
	PATH="$(BIN):$$PATH" $(INSTALL) --no-deps --no-build-isolation --reinstall --editable .
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --requirement pyproject.toml --group dev
	touch $@

# Moves every pin to the newest version that pyproject.toml allows.
constraints: $(VENV)/installed
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --upgrade --no-header --no-annotate \
		pyproject.toml --group dev --output-file constraints.txt
