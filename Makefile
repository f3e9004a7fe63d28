PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint peers benchmark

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

# These peers' pins clash with ours, so each gets an environment. `make test` uses them if they exist.
peers: .venv-verl/.installed .venv-openenv/.installed

.venv-verl/.installed: tests/interop/requirements-verl.txt
	$(PYTHON) -m venv .venv-verl
	.venv-verl/bin/python -m pip install --quiet --no-compile -r $<
	.venv-verl/bin/python -m pip install --quiet --no-compile --no-deps verl==0.9.1
	touch $@

.venv-openenv/.installed:
	$(PYTHON) -m venv .venv-openenv
	.venv-openenv/bin/python -m pip install --quiet --no-compile openenv==0.10.0
	touch $@

benchmark: setup
	$(BIN)/python benchmarks/speed.py
