PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
# A worker takes a whole file, so that its fixtures and cached references are made once.
PYTEST := python -m pytest -q -n 2 --dist loadfile

# Packages are installed without bytecode, so each process that a test starts would otherwise compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint docs install-check test-torch peers

demo: .venv/bench.ready
	$(BIN)/python examples/demo.py

test: .venv/dev.ready .venv/backpack.installed
	$(BIN)/$(PYTEST)

test-quick: .venv/dev.ready .venv/backpack.installed
	$(BIN)/$(PYTEST) -m "not slow"

lint: .venv/dev.ready
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/dev.ready
	$(BIN)/python -m mkdocs build --strict

# The suite on the oldest supported torch and on the newest release, each in an environment of its own.
test-torch: test-torch-oldest test-torch-newest
test-torch-oldest: TORCH = torch==2.11.*
test-torch-newest: TORCH = torch
test-torch-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --upgrade "$(TORCH)" --editable ".[dev]"
	.venv-$*/bin/python -m pip install --quiet --no-deps backpack-for-pytorch unfoldNd
	.venv-$*/bin/$(PYTEST)

install-check: .venv/dev.ready
	$(BIN)/python scripts/check_install.py

# BackPACK and the peers list torchvision, which they do not need and which would replace a CPU build of torch.
.venv/backpack.installed: .venv/dev.ready
	$(PIP) --no-deps backpack-for-pytorch unfoldNd
	@touch $@

peers: .venv/backpack.installed
	$(PIP) scipy torchmetrics pycocotools gguf structlog opt_einsum
	$(PIP) --no-deps laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1 baal==2.1.0 pytorch-ood==0.4.0 mapie==1.6.0 torchcp==1.2.1 asdfghjkl==0.1a5 einconv linear_operator

.PRECIOUS: .venv/%.ready
.venv/%.ready: pyproject.toml
	$(PYTHON) scripts/bootstrap_venv.py $*
	@touch $@
