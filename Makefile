PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test test-races test-clients e2e e2e-engines e2e-cluster test-gpu gpu-kit soak lint bench bench-cluster bench-engines bench-queue bench-limiter bench-gpu bench-kubernetes bench-top image clean

demo: $(VENV)/.runtime
	PATH="$(abspath $(BIN)):$$PATH" sh examples/demo.sh

# The released gpustack-runtime is compared with gpuyard.compat.gpustack.
test: export GPUYARD_TEST_PEER = $(abspath $(VENV)-peer)
test: $(VENV)/.test $(VENV)-peer/.installed
	$(BIN)/python -m pytest -m 'not e2e' -n 3 $(ARGS)

# The same tests with random pauses. They mostly sleep, so more run at once.
test-races: export PYTHONPATH = $(abspath tests/delays)
test-races:
	$(MAKE) test ARGS='-n 8 $(ARGS)'

# Other people's programs, each at a pinned release.
test-clients: export GPUYARD_TEST_CLIENTS = $(abspath $(VENV)-clients)
test-clients: $(VENV)/.test $(VENV)-clients/.installed
	tools/with-lab --engines $(BIN)/python -m pytest tests/clients -n 2 --dist loadgroup $(ARGS)

e2e: e2e-engines e2e-cluster

# One worker per engine.
e2e-engines: $(VENV)/.test
	tools/with-lab --engines $(BIN)/python -m pytest -m 'e2e and not cluster' -n 3 --dist loadgroup $(ARGS)

e2e-cluster: $(VENV)/.test
	tools/with-lab $(BIN)/python -m pytest -m cluster $(ARGS)

# TORCH_PYTHON names a Python that has PyTorch for CUDA. Without it, PyTorch is installed.
TORCH := $(if $(TORCH_PYTHON),,$(VENV)/.gpu)

test-gpu: $(VENV)/.test $(TORCH)
	$(BIN)/python -m pytest -m gpu $(ARGS)

# A folder that runs `gpuyard selftest` on a host with no network.
gpu-kit: $(VENV)/.test
	$(BIN)/python tools/gpu-kit.py dist/gpu-kit

# ARGS=--help lists its options.
soak: $(VENV)/.test
	tools/lab/lab install
	$(BIN)/python -m tests.soak $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Both tools are installed as users install them, each in an environment of its own.
bench: $(VENV)/.test $(VENV)-peer/.installed
	$(PYTHON) -m venv $(VENV)-bench
	$(VENV)-bench/bin/python -m pip install --quiet -c constraints.txt .
	$(BIN)/python -m benchmarks.startup $(VENV)-bench/bin/gpuyard $(VENV)-peer/bin/gpustack-runtime
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.vendors
	$(BIN)/python -m benchmarks.placement
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.sweeps
	$(BIN)/python -m benchmarks.metrics
	$(BIN)/python -m benchmarks.web

# GPUYARD_TEST_DATA names a folder with the trace in openb/.
bench-cluster: export OPENBLAS_NUM_THREADS = 1
bench-cluster: $(VENV)/.test
	$(BIN)/python -m benchmarks.decisions
	$(BIN)/python -m benchmarks.cluster

# The same folder has the job traces in jobs/.
bench-queue: $(VENV)/.test
	$(BIN)/python -m benchmarks.queue

bench-top: $(VENV)/.test $(VENV)-nvitop/.installed
	$(BIN)/python -m benchmarks.top $(abspath $(BIN)/gpuyard $(VENV)-nvitop/bin/nvitop)

bench-limiter: $(VENV)/.test
	$(BIN)/python -m benchmarks.limiter

bench-gpu: $(VENV)/.test $(TORCH)
	$(BIN)/python -m benchmarks.pytorch $(ARGS)

bench-engines: $(VENV)/.test
	tools/with-lab --engines $(BIN)/python -m benchmarks.engines

bench-kubernetes: $(VENV)/.test
	tools/lab/lab install
	$(BIN)/python -m benchmarks.kubernetes

ENGINE ?= docker
IMAGE ?= gpuyard:$(shell sed -n 's/^appVersion: //p' deploy/chart/Chart.yaml)

# BASE names another base image, which needs Python 3.11 or later, pip and glibc.
image:
	rm -rf dist
	$(PYTHON) -m pip wheel --quiet --no-deps -w dist .
	cp constraints.txt dist
	$(ENGINE) build -f deploy/Dockerfile $(if $(BASE),--build-arg BASE=$(BASE)) -t $(IMAGE) dist

clean:
	rm -rf $(VENV) $(VENV)-bench $(VENV)-clients $(VENV)-peer $(VENV)-nvitop dist

PACKAGING := pyproject.toml constraints.txt hatch_build.py $(shell find native -type f)

$(VENV)/.runtime: $(PACKAGING)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

# The tests need the compiler too, and an isolated build would unpack it a second time.
$(VENV)/.test: $(PACKAGING)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) editables hatchling ziglang
	$(INSTALL) --no-build-isolation -e '.[test,lint]'
	touch $@ $(VENV)/.runtime

$(VENV)/.gpu: $(VENV)/.test
	$(INSTALL) --no-build-isolation -e '.[gpu]'
	touch $@

CLIENTS := tests/clients/install.py $(wildcard tests/clients/*.txt deploy/gpustack-runtime/*.toml deploy/gpustack-runtime/*/*.py)

$(VENV)-clients/.installed: $(CLIENTS) | $(VENV)/.test
	$(BIN)/python -m tests.clients.install $(VENV)-clients
	touch $@

$(VENV)-peer/.installed:
	$(PYTHON) -m venv $(VENV)-peer
	$(VENV)-peer/bin/python -m pip install --quiet gpustack-runtime==0.2.6
	touch $@

$(VENV)-nvitop/.installed:
	$(PYTHON) -m venv $(VENV)-nvitop
	$(VENV)-nvitop/bin/python -m pip install --quiet nvitop==1.7.2
	touch $@
