PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: setup test test-slow test-arm check-wheel lint demo

# On Linux, the usual PyTorch brings gigabytes of CUDA. Without a GPU this takes the CPU build: from
# pip's own sources if they have it, and otherwise from PyTorch's.
.venv/torch-installed: constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1 && [ ! -e /dev/kfd ]; then \
		$(INSTALL) --no-deps $(TORCH)+cpu 2>/dev/null || \
		$(INSTALL) --no-deps $(TORCH) --index-url https://download.pytorch.org/whl/cpu; \
	fi
	touch $@

.venv/installed: pyproject.toml .venv/torch-installed
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/demo-installed: pyproject.toml .venv/torch-installed
	$(INSTALL) --constraint constraints.txt --editable '.[hf,report]'
	touch $@

setup: .venv/installed

test: setup
	$(PYTEST) -m "not slow and not gpu"

# Several ranks, Ray, whole architectures, the benchmarks, and the GPU kernels.
test-slow: setup
	$(PYTEST) -m "slow or gpu"

# The runtime's tests on AArch64, under qemu.
test-arm: setup
	tests/run_on_arm.sh

check-wheel: setup
	.ci/check-wheel

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Five minutes of making a reranker faster, with the paragraphs of our manual as its documents.
demo: .venv/demo-installed
	mkdir -p build/demo
	awk -v RS= '/^[A-Z`]/ && NF > 20 { $$1 = $$1; print }' docs/*.md docs/*/*.md > build/demo/manual.txt
	$(BIN)/blockwright optimize cross-encoder/ms-marco-MiniLM-L6-v2 --data build/demo/manual.txt \
		--time 5m --report build/demo/report.html -o build/demo/model.bwx
