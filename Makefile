PYTHON ?= python3
BIN := .venv/bin
# vLLM comes with an NVIDIA GPU. `make install EXTRAS=dev,wandb` chooses otherwise, and is remembered.
INSTALLED := $(shell cat .venv/.installed 2>/dev/null)
EXTRAS ?= $(or $(INSTALLED),$(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo dev,vllm || echo dev))
# The tests' OpenEnv servers. It needs an older mcp than vLLM's, so it is in no extra, and beside vLLM they are skipped.
OPENENV := $(if $(findstring vllm,$(EXTRAS)),,openenv)
# Slurm's tests need root, and are left to .ci/slurm.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/orchestrator/slurm

.PHONY: install generate quickstart gpu-check test test-slow lint

install: .venv/.installed

ifneq ($(EXTRAS),$(INSTALLED))
.PHONY: .venv/.installed
endif
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]' $(OPENENV)
	echo $(EXTRAS) >$@

generate: install
	$(BIN)/python -m workers.stage.generate
	$(BIN)/python -m docs.generate_cli

quickstart: install
	$(BIN)/python -m orchestrator +sweep=quickstart

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
