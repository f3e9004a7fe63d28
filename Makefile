PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint test-verl benchmark

setup: .venv/.installed

.venv/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

demo: setup
	$(BIN)/rolltree train dispatch-mini

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# verl's pins clash with ours, so it gets an environment of its own. `make test` uses it if it is there.
.venv-verl/.installed: tests/interop/requirements-verl.txt
	$(PYTHON) -m venv .venv-verl
	.venv-verl/bin/python -m pip install --quiet -r $<
	.venv-verl/bin/python -m pip install --quiet --no-deps verl==0.9.1
	touch $@

test-verl: setup .venv-verl/.installed
	$(BIN)/pytest tests/interop -k verl

benchmark: setup
	$(BIN)/python benchmarks/speed.py
