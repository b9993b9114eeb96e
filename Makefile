PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint reference

install: .venv/.installed

# torch goes first, at a fixed version, so that no other package pulls in a newer build.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/interp-icl demo --overwrite

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: install
	$(BIN)/python docs/make_reference.py
