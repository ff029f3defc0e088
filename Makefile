PYTHON ?= python3
# With GPUs, set WORKERS=0 so that two tests do not share one.
WORKERS ?= 2
BIN := .venv/bin
INSTALLED := .venv/.installed
OLD_TRANSFORMERS := .venv/transformers-4.54 .venv/transformers-4.57

.PHONY: setup demo test test-quick test-examples test-compiled test-cluster lint docs gpu-check bench bench-step bench-stages bench-host bench-trainer bench-plan plan-table bench-data bench-index bench-serve bench-samplers bench-rollouts bench-media bench-lengths

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Exports are tested in the releases that Monet's and LLaDA's tools pin. They share the environment's torch.
$(OLD_TRANSFORMERS): .venv/transformers-%: | setup
	PIP_CONSTRAINT= $(BIN)/pip install --quiet --no-warn-conflicts --target $@.partial 'transformers==$*.*'
	PIP_CONSTRAINT= $(BIN)/pip install --quiet --target $@.partial --no-deps 'peft==0.18.*'
	mv $@.partial $@

demo: setup
	$(BIN)/monet-ds demo $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder -m 'not example and not compiled' $(ARGS)

test-quick: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) --dist loadfile -m 'not slow' $(ARGS)

test-examples: setup $(OLD_TRANSFORMERS)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) -m example $(ARGS)

test-compiled: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) -m compiled $(ARGS)

test-cluster: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) tests/two_hosts $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/monet-ds schema --markdown > docs/keys.md

# It installs nothing, so that it runs offline: in .venv if there is one, and else in $(PYTHON).
gpu-check:
	PYTHONPATH=$(CURDIR):$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH} \
	 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m monet_ds.benchmarks.gpu_check $(ARGS)

bench: setup
	$(BIN)/python kernels/benchmarks/run.py $(ARGS)

bench-step: setup
	$(BIN)/python -m monet_ds.benchmarks.step $(ARGS)

bench-stages: setup
	$(BIN)/python -m monet_ds.benchmarks.stages $(ARGS)

bench-host: setup
	$(BIN)/python -m monet_ds.benchmarks.host $(ARGS)

bench-trainer: setup
	$(BIN)/python -m monet_ds.benchmarks.beside_trainer $(ARGS)

bench-plan: setup
	$(BIN)/python -m monet_ds.benchmarks.plan $(ARGS)

plan-table: setup
	$(BIN)/python -m monet_ds.benchmarks.plan_table

bench-data: setup
	$(BIN)/python -m monet_ds.benchmarks.stream $(ARGS)

bench-index: setup
	$(BIN)/python -m monet_ds.benchmarks.indexing $(ARGS)

bench-serve: setup
	$(BIN)/python -m monet_ds.benchmarks.serving $(ARGS)

bench-samplers: setup
	$(BIN)/python -m monet_ds.benchmarks.samplers $(ARGS)

bench-rollouts: setup
	$(BIN)/python -m monet_ds.benchmarks.rollouts $(ARGS)

bench-media: setup
	$(BIN)/python -m monet_ds.benchmarks.media $(ARGS)

bench-lengths: setup
	$(BIN)/python -m monet_ds.benchmarks.lengths $(ARGS)
