PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
VLLM_VENV ?= .venv-vllm
VLLM_PYTHON := $(abspath $(VLLM_VENV))/bin/python
VLLM_REQUIREMENTS := pyproject.toml tests/real_vllm/requirements.txt
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
# The tests compare exact results on the CPU. `check-gpu` runs those that are for a GPU.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs')
SOURCES ?= wheel
export PYO3_PYTHON := $(BIN)/python
# Without cached bytecode, every process that a test starts compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-rust test-python quick test-vllm test-package check-gpu lint bench build constraints

demo: build
	$(BIN)/gold train --config examples/demo/config.yaml

# Side by side, since the linters and pytest each leave a core idle at times.
test: build
	$(MAKE) --no-print-directory --jobs 2 test-python test-rust

test-rust: lint
	cargo test --locked --quiet

test-python: build
	$(PYTEST)

quick: build
	$(PYTEST) -m "not slow"

test-vllm: $(VLLM_VENV)/linked
	OMP_NUM_THREADS=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 \
		$(VLLM_PYTHON) -m pytest --quiet tests/real_vllm

test-package: $(VENV)/installed
	for source in $(SOURCES); do tests/package/check.sh $(BIN) $$source || exit; done

# It builds and downloads nothing, so it uses WHEELS, or else the gold that is installed.
check-gpu:
	$(if $(wildcard $(VENV)/built),$(BIN)/python,$(PYTHON)) benches/check_gpu.py $(if $(WHEELS),--wheels $(WHEELS)) $(FLAGS)

lint: build
	cargo fmt --check
	cargo clippy --locked --quiet --all-targets --features python -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo --no-cache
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

# The extension is abi3, so this environment shares the editable install instead of building over it.
$(VLLM_VENV)/linked: $(VLLM_VENV)/installed $(VENV)/built
	source="$$($(BIN)/python $(SITE_PACKAGES))" && target="$$($(VLLM_PYTHON) $(SITE_PACKAGES))" && \
		rm -rf "$$target"/gold_distill* && cp -R "$$source"/gold_distill* "$$target"
	touch $@

$(VLLM_VENV)/installed: $(VLLM_REQUIREMENTS) constraints-vllm.txt | $(VENV)/installed
	test -x $(VLLM_PYTHON) || $(BIN)/python -m venv --without-pip $(VLLM_VENV)
	$(BIN)/uv pip install --quiet --python $(VLLM_PYTHON) --constraint constraints-vllm.txt \
		$(addprefix --requirement ,$(VLLM_REQUIREMENTS))
	touch $@

# Moves every pin to the newest version that pyproject.toml allows.
constraints: $(VENV)/installed
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --upgrade --no-header --no-annotate \
		pyproject.toml --group dev --output-file constraints.txt
	$(BIN)/uv pip compile --quiet --python-version 3.11 --upgrade --no-header \
		--no-annotate $(VLLM_REQUIREMENTS) --output-file constraints-vllm.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --upgrade --no-header --no-annotate \
		pyproject.toml tests/package/oldest.txt --output-file constraints-oldest.txt
