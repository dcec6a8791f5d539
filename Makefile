# Each command makes its own virtual environment and installs what it needs.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN = Scripts
else
PYTHON ?= python3
BIN = bin
endif
WORKERS ?= 2

# Python compiles what is imported, which is far less than what is installed.
INSTALL = install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Triton stays off the path of the other tests, since torch imports it wherever it can.
OLDEST_TRITON = .venv-test/triton-3.6
NEWEST_TRITON = .venv-test/triton-newest
# Huawei's compilers exist only for x86-64 and Python 3.11 or older; elsewhere their tests skip.
ASCEND = $(shell $(PYTHON) -c 'import platform, sys; \
	print(".venv-ascend/installed" * (platform.machine() == "x86_64" and sys.version_info < (3, 12)))')

# Conformance cases, the fuzzers' samples, whole runs of models and fresh installations.
LONG = tests/frontends/test_backend_nodes.py tests/fuzz/test_sample.py tests/fuzz/test_passes.py \
	tests/opinfo tests/torch_fuzz tests/pytorch/test_generate.py tests/ops/test_training_example.py \
	tests/test_install.py

# Python for Windows, and what is tested with it under Wine.
WINDOWS = .venv-windows/python
ON_WINDOWS = tests/frontends/test_cases.py tests/stored tests/backends/test_linking.py \
	$(addprefix tests/serving/test_,files.py processes.py stopping.py)
# pip reads markers for this system, and so misses colorama. Newer pydantic needs a DLL that
# Wine 8 lacks.
FOR_WINDOWS = --platform win_amd64 --python-version 3.11 --only-binary :all: \
	pip pytest pytest-xdist onnxruntime colorama "pydantic<2.7.2"

.PHONY: demo test browser test-long device-compilers test-devices windows-python test-windows \
	lint clean

demo: .venv-demo/installed
	.venv-demo/$(BIN)/anyshape demo

test: .venv-test/installed
	.venv-test/$(BIN)/pytest -n $(WORKERS) --dist loadgroup --ignore tests/devices \
		$(addprefix --ignore ,$(LONG)) $(ARGS)

browser: .venv-test/installed
	.venv-test/$(BIN)/playwright install --with-deps chromium

test-long: .venv-test/installed
	.venv-test/$(BIN)/pytest -n $(WORKERS) --dist loadgroup $(LONG) $(ARGS)

device-compilers: $(OLDEST_TRITON) $(NEWEST_TRITON) $(ASCEND)

test-devices: device-compilers
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) ASCEND_PYTHON=$(if $(ASCEND),$(abspath .venv-ascend)/bin/python) \
		.venv-test/$(BIN)/pytest -n $(WORKERS) --dist worksteal tests/devices $(ARGS)
	PYTHONPATH=$(abspath $(NEWEST_TRITON)) .venv-test/$(BIN)/pytest -n $(WORKERS) --dist worksteal \
		tests/devices/test_cubins.py tests/devices/test_kernels.py \
		-k "encoder or glue or convolutions or routing"

windows-python: .venv-windows/installed

test-windows: windows-python
	rm -rf .venv-windows/wheel
	.venv-test/bin/pip wheel --quiet --no-deps --wheel-dir .venv-windows/wheel .
	.ci/wine $(WINDOWS)/python.exe -m pip $(INSTALL) --no-index --no-deps --force-reinstall \
		--no-warn-script-location .venv-windows/wheel/*.whl
	.ci/wine $(WINDOWS)/Scripts/anyshape.exe demo
	.ci/wine $(WINDOWS)/python.exe -m pytest -n $(WORKERS) $(or $(ARGS),$(ON_WINDOWS))
	WINDOWS_PYTHON="'$(CURDIR)/.ci/wine' '$(CURDIR)/$(WINDOWS)/python.exe'" \
		.venv-test/bin/pytest tests/stored/test_other_system.py

lint: .venv-test/installed
	.venv-test/$(BIN)/ruff check .
	.venv-test/$(BIN)/ruff format --check .
	.venv-test/$(BIN)/mypy
	.venv-test/$(BIN)/lint-imports

clean:
	rm -rf .venv-demo .venv-test .venv-ascend .venv-windows

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/$(BIN)/pip $(INSTALL) --editable .
	touch $@

.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/$(BIN)/pip $(INSTALL) --editable ".[test,lint]"
	touch $@

$(OLDEST_TRITON): VERSION = ==3.6.*
$(OLDEST_TRITON) $(NEWEST_TRITON): | .venv-test/installed
	.venv-test/$(BIN)/pip $(INSTALL) --no-deps --target $@ "triton$(VERSION)"

.venv-windows/installed: .venv-test/installed
	rm -rf .venv-windows
	micromamba create --yes --quiet --prefix $(abspath $(WINDOWS)) --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	.venv-test/bin/pip $(INSTALL) --target $(WINDOWS)/Lib/site-packages $(FOR_WINDOWS) .
	.ci/wine winecfg -v win10
	touch $@

# triton-ascend installs as `triton`, and does not declare what it needs.
.venv-ascend/installed:
	$(PYTHON) -m venv .venv-ascend
	.venv-ascend/bin/pip $(INSTALL) --no-deps \
		triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 setuptools "numpy<2.4"
	touch $@
