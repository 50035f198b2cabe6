PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most installed modules are never imported, and compiling them all takes half of the installation.
PIP := $(BIN)/pip install --quiet --no-compile
TORCH ?= 2.13.0
OLDEST ?= .venv-oldest
NEWEST ?= .venv-newest
NEWEST_TORCH := 2.16
PYTEST := -m pytest --quiet --numprocesses 2
# By default the files with the fewest tests run last, and those are the slowest, so one worker would wait.
BY_FILE := --dist loadfile --no-loadscope-reorder
# The peers come without their dependencies, because those include a torchvision that would replace torch.
PEERS := --no-deps curvlinops-for-pytorch==3.0.1 backpack-for-pytorch==1.7.1

# On Linux, the default build of torch brings gigabytes of CUDA libraries.
CPU_ONLY := $(shell [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1 && echo yes)

.PHONY: run test test-oldest test-newest lint wheel

run: $(VENV)/installed
	$(BIN)/python experiments/train_tiny.py --stats_steps 50

test: $(VENV)/installed-for-development
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) $(BY_FILE)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) test/devices --device standin

# Needs micromamba. Python, torch and every other dependency are at their lower bounds in pyproject.toml.
test-oldest: $(OLDEST)/installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python $(PYTEST) $(BY_FILE)

# What `pip install` gives a new user. Delete the environment to pick up later releases.
test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/python -c 'import torch; assert torch.__version__ >= "$(NEWEST_TORCH)", torch.__version__; print("torch", torch.__version__)'
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python $(PYTEST) $(BY_FILE)
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python $(PYTEST) test/devices --device standin

lint: $(VENV)/installed-for-development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	mkdir -p build/typing && ln -sfn ../../experiments build/typing/curv_experiments
	MYPYPATH=build/typing $(BIN)/mypy -p curv -p autograd_lib -p curv_experiments
	$(BIN)/lint-imports

wheel: $(VENV)/installed-for-development
	bash .ci/check-wheel $(BIN)/python

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
ifeq ($(CPU_ONLY),yes)
	$(PIP) torch==$(TORCH)+cpu 2>/dev/null || $(PIP) torch==$(TORCH)+cpu --index-url https://download.pytorch.org/whl/cpu
else
	$(PIP) torch==$(TORCH)
endif
	$(PIP) --editable .
	touch $@

$(VENV)/installed-for-development: $(VENV)/installed
	$(PIP) --editable ".[test,lint]"
	$(PIP) $(PEERS)
	touch $@

$(OLDEST)/bin/pip:
	micromamba create --yes --quiet --prefix $(abspath $(OLDEST)) --channel conda-forge python=3.10 pytorch-cpu=2.6 pip

$(OLDEST)/installed: pyproject.toml | $(OLDEST)/bin/pip
	sed -n '/^\[project\]/,/^\[project.scripts\]/p' $< | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/bounds.txt --editable ".[test]"
	$(OLDEST)/bin/pip install --quiet $(PEERS)
	touch $@

$(NEWEST)/bin/pip:
	$(PYTHON) -m venv $(NEWEST)

$(NEWEST)/installed: pyproject.toml | $(NEWEST)/bin/pip
	$(NEWEST)/bin/pip install --quiet "torch>=$(NEWEST_TORCH)" --editable ".[test]"
	$(NEWEST)/bin/pip install --quiet $(PEERS)
	touch $@
