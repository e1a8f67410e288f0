PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint sweep bench bench-rewrites

demo: .venv/demo
	$(BIN)/python examples/semantic_search.py

test: .venv/dev
	$(BIN)/pytest tests --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

# Every float32 through exp, erf and tanh, and many more random programs.
sweep: .venv/dev
	$(BIN)/pytest tests -m sweep -rP --show-capture=stdout

# For example: make bench ARGS="minilm-s128 --threads 1"
bench: .venv/bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-rewrites: .venv/demo
	$(BIN)/python benchmarks/rewrites.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp says that the extra of that name is installed.
.venv/demo .venv/dev .venv/bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(@F)]'
	touch $@
