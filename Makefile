PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -q --disable-pip-version-check -c constraints.txt

.PHONY: demo demo-review test test-all lint docs bench

demo: .venv/has-stopline
	@$(BIN)/python examples/refund/demo.py

demo-review: .venv/has-stopline
	@$(BIN)/python examples/review/demo.py

test: .venv/has-test
	$(BIN)/python -m pytest -q tests/test_real_model.py  # apart, since the model takes every core
	$(BIN)/python -m pytest -q -n auto --ignore tests/test_real_model.py

# The same, with the local model running, so that nothing is skipped.
test-all: .venv/has-test
	$(BIN)/python examples/local_model/local_model.py $(MAKE) test

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

bench: .venv/has-stopline
	$(BIN)/python benchmarks/run.py --setup
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/many_runs.py

docs: .venv/has-stopline
	$(BIN)/python -c 'from stopline.diagnose.explain import as_page; print(as_page(), end="")' > docs/errors.md.new
	mv docs/errors.md.new docs/errors.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stopline needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/has-stopline: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e .
	@touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e '.[$*]'
	@touch $@ .venv/has-stopline
