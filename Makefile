# Each target makes the environment that it needs. On Linux, PyPI's torch is a CUDA build of several
# GB; for the CPU build, point PIP_EXTRA_INDEX_URL at PyTorch's CPU index (see its install page).
PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?= -n 2 --dist worksteal
BIN = $(VENV)/bin
C_FILES = $(wildcard workers/native/*.[ch])
NATIVE = workers/native/_native.abi3.so
QUICK = tests/order tests/spec tests/supervisor tests/system tests/golden tests/workers/native \
	tests/client/test_start.py tests/test_smoke.py

.PHONY: demo quick test sanitize lint docs wheel bench package-test conda-test clean
.PRECIOUS: %/bin/python

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# The tests start thousands of processes. Where Python may not write bytecode, each would compile anew.
quick test: %: $(VENV)/.% $(NATIVE)
	$(BIN)/python -m compileall -q shmloader workers
	$(BIN)/python -m pytest $(PYTEST_FLAGS) $(if $(filter quick,$@),$(QUICK))

sanitize: $(VENV)/.test
	PYTHON=$(BIN)/python bash .ci/sanitize

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict shmloader workers

# A broken link, a missing anchor and a page outside the contents are warnings, and so fail it.
docs: $(VENV)/.docs
	rm -rf build/site
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs \
		--doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html"

wheel: .venv-wheel/.tools
	rm -rf dist build/wheel
	.venv-wheel/bin/python -m build --quiet --outdir build/wheel \
		--config-setting=--build-option=--py-limited-api=cp311
	@.venv-wheel/bin/python -m zipfile --list build/wheel/*.whl | grep -q '_native\.abi3\.so' || { \
		echo "The wheel has no _native.abi3.so. Either the C code does not compile, or Python is" \
			"3.15 or later, whose name for that file earlier Pythons do not look for."; exit 1; }
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

package-test:
	PYTHON=$(PYTHON) bash .ci/package

conda-test:
	bash .ci/conda

# The rivals start from the bytecode that pip wrote, so shmloader does too.
bench: .venv-bench/.peers $(NATIVE)
	.venv-bench/bin/python -m compileall -q shmloader workers bench/*.py bench/loaders
	.venv-bench/bin/python -m bench.speed $(BENCH_FLAGS)
	.venv-bench/bin/python -m bench.raw

clean:
	rm -rf .venv .venv-* build dist *.egg-info workers/native/*.so bench/data bench/results

# An install passes over a C error, so that users need no compiler. This rule does not.
$(NATIVE): $(C_FILES)
	rm -f workers/native/*.so
	$(CC) -shared -fPIC -O3 -fwrapv -fvisibility=hidden -Werror=implicit-function-declaration \
		-I"$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		workers/native/*.c -o $@

%/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/.demo: pyproject.toml $(C_FILES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.quick $(VENV)/.test $(VENV)/.lint $(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(subst .,,$(@F))]'
	touch $@

.venv-wheel/.tools: | .venv-wheel/bin/python
	.venv-wheel/bin/python -m pip install --quiet auditwheel 'build>=1.4' patchelf
	touch $@

# LitData asks for torchvision, which it does not need here and which does not load beside the CPU
# build of torch. So the peers extra has its other needs.
.venv-bench/.peers: pyproject.toml | .venv-bench/bin/python
	.venv-bench/bin/python -m pip install --quiet --editable '.[bench,peers]'
	.venv-bench/bin/python -m pip install --quiet --no-deps litdata==0.2.78
	touch $@
