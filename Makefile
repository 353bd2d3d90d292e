PYTHON ?= python3.11
BIN := .venv/bin

.PHONY: install models demo test lint bench constraints

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/raydata demo

# The tests contact nothing, so the models that they use are downloaded beforehand.
models: .models/.downloaded

.models/.downloaded: tests/download_models.py | install
	$(BIN)/python $< .models
	touch $@

test: install models
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# TensorFlow is only a peer, and its pins clash with ours, so it gets an environment of its own.
.venv-tf/.installed:
	$(PYTHON) -m venv .venv-tf
	.venv-tf/bin/pip install --quiet tensorflow-cpu
	touch $@

bench: install .venv-tf/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	RAYDATA_BENCH_TF=$(CURDIR)/.venv-tf/bin/python $(BIN)/python -m benchmarks $(ARGS)

# Records the versions in .venv as the tested ones. CUDA libraries follow from torch's own pins.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -v -i -E '^(nvidia-|cuda-|triton)' > constraints.txt
