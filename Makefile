# Each command makes its own virtual environment and installs what it needs.
PYTHON ?= python3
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

# ONNX's conformance cases and the fuzzer's samples, which take a third of the time.
SWEEPS = tests/frontends/test_backend_nodes.py tests/fuzz/test_sample.py tests/fuzz/test_passes.py

.PHONY: demo test test-sweeps device-compilers test-devices lint clean

demo: .venv-demo/installed
	.venv-demo/bin/anyshape demo

test: .venv-test/installed
	.venv-test/bin/pytest -n $(WORKERS) --dist loadgroup --ignore tests/devices \
		$(addprefix --ignore ,$(SWEEPS)) $(ARGS)

test-sweeps: .venv-test/installed
	.venv-test/bin/pytest -n $(WORKERS) --dist loadgroup $(SWEEPS) $(ARGS)

device-compilers: $(OLDEST_TRITON) $(NEWEST_TRITON) $(ASCEND)

test-devices: device-compilers
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) ASCEND_PYTHON=$(if $(ASCEND),$(abspath .venv-ascend)/bin/python) \
		.venv-test/bin/pytest -n $(WORKERS) --dist worksteal tests/devices $(ARGS)
	PYTHONPATH=$(abspath $(NEWEST_TRITON)) .venv-test/bin/pytest -n $(WORKERS) --dist worksteal \
		tests/devices/test_cubins.py tests/devices/test_kernels.py \
		-k "encoder or glue or convolutions or routing"

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

clean:
	rm -rf .venv-demo .venv-test .venv-ascend

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip $(INSTALL) --editable .
	touch $@

.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip $(INSTALL) --editable ".[test,lint]"
	touch $@

$(OLDEST_TRITON): VERSION = ==3.6.*
$(OLDEST_TRITON) $(NEWEST_TRITON): | .venv-test/installed
	.venv-test/bin/pip $(INSTALL) --no-deps --target $@ "triton$(VERSION)"

# triton-ascend installs as `triton`, and does not declare what it needs.
.venv-ascend/installed:
	$(PYTHON) -m venv .venv-ascend
	.venv-ascend/bin/pip $(INSTALL) --no-deps \
		triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 setuptools "numpy<2.4"
	touch $@
