# Each target creates what it needs in $(VENV). For another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint notebooks accelerator bench bench-text bench-levanter

demo: $(VENV)/.has-train
	$(BIN)/python tools/pretrain.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(ARGS)

quick:
	@$(MAKE) --no-print-directory test ARGS='-m "not slow" $(ARGS)'

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.has-test
	$(BIN)/python tools/notebooks.py $(ARGS)

# Only your own JAX knows your accelerator, so this uses $(PYTHON) if jaxloader's dependencies are installed there.
accelerator:
	@if $(PYTHON) -c 'from jaxloader import *' 2>/dev/null; then python=$(PYTHON); \
	else echo "$(PYTHON) cannot import jaxloader, so this runs in $(VENV), on CPU devices. To use an accelerator, run: pip install ."; \
	$(MAKE) --no-print-directory $(VENV)/.has-hf && python=$(BIN)/python; fi && \
	PYTHONPATH=. $$python tools/accelerator.py $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python tools/benchmark.py $(ARGS)

# transformers and Levanter hold other packages back, so these two have environments of their own.
bench-text: $(VENV)/.has-bench
	$(MAKE) $(VENV)-text/.has-all VENV=$(VENV)-text
	$(VENV)-text/bin/pip install --quiet datasets
	PEER_PYTHON=$(BIN)/python $(VENV)-text/bin/python tools/benchmark.py tokenizing streams instructions chat_workers caching

bench-levanter: $(VENV)-levanter/.has-trainer
	$(VENV)-levanter/bin/python tools/benchmark.py levanter

include tools/trainers/trainers.mk

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxloader needs Python 3.11 or later: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
