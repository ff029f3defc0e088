PYTHON ?= python3
# With GPUs, set WORKERS=0 so that two tests do not share one.
WORKERS ?= 2
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-quick test-cluster lint bench bench-step bench-plan bench-data bench-lengths

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/monet-ds demo $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: setup
	$(BIN)/pytest -q -m 'not slow' $(ARGS)

test-cluster: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/two_hosts $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python kernels/benchmarks/run.py $(ARGS)

bench-step: setup
	$(BIN)/python -m monet_ds.benchmarks.step $(ARGS)

bench-plan: setup
	$(BIN)/python -m monet_ds.benchmarks.plan $(ARGS)

bench-data: setup
	$(BIN)/python -m monet_ds.benchmarks.stream $(ARGS)

bench-lengths: setup
	$(BIN)/python -m monet_ds.benchmarks.lengths $(ARGS)
