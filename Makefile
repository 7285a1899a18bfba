PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
RIG := llamacpp triton collector prometheus nginx chromium docker grafana_schema \
	grafana_data kubernetes linters operator_schema gate_schemas systemd base_image \
	ollama litellm tinyproxy embeddings rerank

.PHONY: demo test lint e2e benchmark dashboards keywords

demo: $(BIN)/benchd
	$(BIN)/benchd demo

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy dashboards scripts
	$(BIN)/lint-imports

e2e: $(READY)
	for part in $(RIG); do tests/e2e/rig/serve $$part || exit; done
	$(BIN)/pytest -q -o addopts= tests/e2e

dashboards: $(READY)
	$(BIN)/python -m dashboards

keywords: $(READY)
	$(BIN)/python -m scripts.keywords

benchmark: $(READY)
	for part in llamacpp triton collector; do tests/e2e/rig/serve $$part || exit; done
	benchmarks/install-peers
	$(BIN)/python -m compileall -q benchd
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.workers

$(BIN)/benchd: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(READY): $(BIN)/benchd
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
