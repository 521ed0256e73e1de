# Each target sets up the virtual environment that it needs. Training's has no PyTorch.
PYTHON ?= python3
# pip compiles no bytecode here, so each process would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint docs

train: .venv/installed
	.venv/bin/bilevel train frozen-lake $(ARGS)

test: .venv-test/installed
	.venv-test/bin/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/lint-imports
	.venv-test/bin/mypy

docs: .venv-test/installed
	NO_MKDOCS_2_WARNING=1 .venv-test/bin/mkdocs build

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet --no-compile --group dev \
		--editable ".[alfworld,benchmarks,local-llm,mcp,tensorboard,wandb]"
	touch $@
