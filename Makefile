PYTHON ?= python3.11
BIN := .venv/bin
LOWEST := .venv-lowest/bin
# A file's tests share their stores and models, so they stay in one process.
SIDE_BY_SIDE := --numprocesses=2 --dist=loadfile

.PHONY: install models oldest-ray lerobot demo test test-all test-lowest lint reference docs bench constraints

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

# The oldest Ray that raydata supports. It goes in front of the one in .venv.
# Outside a `site-packages`, fingerprints would take it for the code of a user.
oldest-ray: .venv-oldest-ray/.installed

.venv-oldest-ray/.installed: | install
	$(BIN)/pip install --quiet --no-deps --target .venv-oldest-ray/site-packages "ray==2.58.*"
	touch $@

# LeRobot is an oracle and a peer. It needs a newer Python and an older torch, and its decoder needs
# FFmpeg's libraries, all of which conda-forge has. This takes micromamba.
lerobot: .venv-lerobot/.installed

.venv-lerobot/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-lerobot --channel conda-forge \
		python=3.12 pip "pytorch-cpu=2.10" torchvision torchcodec
	.venv-lerobot/bin/pip install --quiet "lerobot[dataset]==0.7.1"
	touch $@

# Tests start hundreds of processes, and where Python may write no bytecode each would compile anew.
test: install models
	$(BIN)/python -m compileall -q raydata
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not slow" $(ARGS)

test-all: test oldest-ray
	$(BIN)/pytest $(SIDE_BY_SIDE) --no-loadscope-reorder -m slow $(ARGS)
	PYTHONPATH=$(CURDIR)/.venv-oldest-ray/site-packages $(BIN)/pytest -m oldest_ray $(ARGS)

# The lowest version of each direct dependency and of each extra that users install. All else is as
# new as it can be, as in a user's environment.
.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(LOWEST)/pip install --quiet uv
	$(LOWEST)/uv pip compile --quiet --python $(LOWEST)/python --resolution lowest-direct \
		--extra decord --extra delta --extra episodes --extra notify --extra text \
		--output-file .venv-lowest/lowest.txt pyproject.toml
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python --compile-bytecode \
		--constraint .venv-lowest/lowest.txt --editable ".[dev]"
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python --no-deps \
		--target .venv-lowest/newest alembic sqlalchemy
	touch $@

# No quick test uses transformers' Trainer.
# MLflow sets no bounds on its database's libraries, so the oldest MLflow also meets the newest.
test-lowest: .venv-lowest/.installed models
	$(LOWEST)/python -m compileall -q raydata
	$(LOWEST)/pytest $(SIDE_BY_SIDE) -m "not slow" $(ARGS)
	$(LOWEST)/pytest tests/trainers/test_huggingface.py
	PYTHONPATH=$(CURDIR)/.venv-lowest/newest $(LOWEST)/pytest tests/sweeps/registry/test_registry.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: install
	$(BIN)/python docs/generate.py

# The copy keeps the layout of the checkout, so that the same links work in both.
docs: install
	rm -rf build/pages
	mkdir -p build/pages/docs
	cp *.md LICENSE build/pages
	cp docs/*.md docs/*.png build/pages/docs
	$(BIN)/zensical build --strict --clean

# TensorFlow is only a peer, and its pins clash with ours, so it gets an environment of its own.
.venv-tf/.installed:
	$(PYTHON) -m venv .venv-tf
	.venv-tf/bin/pip install --quiet tensorflow-cpu
	touch $@

# pyg-lib is built for an older torch, and rclone serves a folder as S3. Both take micromamba.
.venv-pyg-lib/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-pyg-lib --channel conda-forge \
		python=3.11 pyg-lib=0.4 pytorch_geometric psutil
	touch $@

.venv-rclone/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-rclone --channel conda-forge rclone
	touch $@

bench: install lerobot .venv-tf/.installed .venv-pyg-lib/.installed .venv-rclone/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	RAYDATA_LEROBOT=$(CURDIR)/.venv-lerobot/bin/python \
		RAYDATA_BENCH_PYG_LIB=$(CURDIR)/.venv-pyg-lib/bin/python \
		RAYDATA_BENCH_RCLONE=$(CURDIR)/.venv-rclone/bin/rclone \
		RAYDATA_BENCH_TF=$(CURDIR)/.venv-tf/bin/python $(BIN)/python -m benchmarks $(ARGS)

# Records the versions in .venv as the tested ones. CUDA libraries follow from torch's own pins.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -v -i -E '^(nvidia-|cuda-|triton)' > constraints.txt
