PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install-check

demo: .venv/bench.ready
	$(BIN)/python examples/demo.py

test: .venv/dev.ready
	$(BIN)/python -m pytest -q

lint: .venv/dev.ready
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

install-check: .venv/dev.ready
	$(BIN)/python scripts/check_install.py

.PRECIOUS: .venv/%.ready
.venv/%.ready: pyproject.toml
	$(PYTHON) scripts/bootstrap_venv.py $*
	@touch $@
