# Each command makes its own virtual environment and installs what it needs.
PYTHON ?= python3
WORKERS ?= 2

.PHONY: demo test lint clean

demo: .venv-demo/installed
	.venv-demo/bin/anyshape demo

test: .venv-test/installed
	.venv-test/bin/pytest -n $(WORKERS) --dist loadgroup $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

clean:
	rm -rf .venv-demo .venv-test

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet --disable-pip-version-check --editable ".[test,lint]"
	touch $@
