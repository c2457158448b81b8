PYTHON ?= python3
BIN := .venv/bin
DATA ?= data
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-fast test-slow lint docs test-oldest install-check crash-check benchmark gpu-wheels gpu-check

setup: .venv/.ready

.venv/.ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	sh scripts/install_spacy_model.sh $(BIN)/python
	touch $@

demo: setup
	$(BIN)/vlmask pretrain --strategy objects --output_dir runs/demo --overwrite_output_dir

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python scripts/build_reference.py build/reference

# mypy uses one core, so the tests run beside it.
test: setup
	$(MAKE) --no-print-directory --jobs 2 lint test-fast

test-fast: setup
	$(PYTEST) -m "not slow"

test-slow: setup
	$(PYTEST) -m slow

# Runs the tests on the oldest supported transformers release.
test-oldest: setup
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/oldest \
		transformers==5.17.0 "huggingface_hub<2" httpx httpcore
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin

install-check: setup
	sh scripts/install_check.sh $(CURDIR)/$(BIN)/python

crash-check: setup
	$(BIN)/pytest tests/integration/test_signals.py --kills 20 --capture no

benchmark: setup
	$(BIN)/python benchmarks/run.py --data $(DATA)

# For a GPU machine with torch and transformers but no network: run this first, then copy wheels/ to that machine.
gpu-wheels: setup
	$(BIN)/python -m pip download --quiet --dest wheels --no-deps --only-binary :all: --python-version 3.12 \
		datasets dill multiprocess xxhash pybase64 evaluate sacrebleu colorama lxml portalocker tabulate py3langid

gpu-check:
	sh scripts/gpu_check.sh $(PYTHON) $(ROWS)
