PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint e2e

demo: $(READY)
	$(BIN)/benchd demo

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

e2e: $(READY)
	for part in llamacpp triton collector prometheus; do tests/e2e/rig/serve $$part || exit; done
	$(BIN)/pytest -q -o addopts= tests/e2e

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
