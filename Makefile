PYTHON ?= python3
BIN := .venv/bin
# A run finds the package here, even if .venv was made in another checkout.
export PYTHONPATH := $(CURDIR)

.PHONY: quickstart test test-slurm lint bench docs

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

quickstart: .venv/installed
	$(BIN)/vloom train configs/quickstart.yaml
	$(BIN)/python examples/caption.py runs/quickstart/final builtin:shapes/test 24

test: .venv/installed
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal --durations 12

# Starts a private two-node cluster on loopback. Needs root on Debian.
test-slurm: .venv/installed
	$(BIN)/pytest --quiet -m slurm

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Choose cases or a device as in: make bench BENCH="decoding --device cuda"
bench: .venv/installed data/manual data/stamps
	$(BIN)/python -m benchmarks $(BENCH)

data/%: | .venv/installed
	$(BIN)/python examples/sample-data data $*

# Rewrites the files that are generated from the source.
docs: .venv/installed
	$(BIN)/python docs/generate.py
