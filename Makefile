PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: setup test test-slow check-wheel lint demo

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: setup
	$(PYTEST) -m "not slow and not gpu"

# Several ranks, Ray, whole architectures, the benchmarks, and the GPU kernels.
test-slow: setup
	$(PYTEST) -m "slow or gpu"

check-wheel: setup
	.ci/check-wheel

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Five minutes of making a reranker faster, with the paragraphs of our manual as its documents.
demo: setup
	mkdir -p build/demo
	awk -v RS= '/^[A-Z`]/ && NF > 20 { $$1 = $$1; print }' docs/*.md docs/*/*.md > build/demo/manual.txt
	$(BIN)/blockwright optimize cross-encoder/ms-marco-MiniLM-L6-v2 --data build/demo/manual.txt \
		--time 5m --report build/demo/report.html -o build/demo/model.bwx
