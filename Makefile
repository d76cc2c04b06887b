PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
KERNEL_SOURCES := $(wildcard runtime/specrelease_runtime/kernels/c/*.[ch])

.PHONY: setup demo test lint generate engine-definitions test-gpu test-upgrade test-vllm check-images check-install
.PHONY: bench bench-depth bench-head bench-gpu bench-llama-cpp bench-remote bench-rollback bench-vllm
.PHONY: check-release test-node calibrate calibrate-evaluate calibrate-real chaos exactness histories soak

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(KERNEL_SOURCES)
	@echo "Setting up .venv (a few minutes, the first time)"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[runtime,sandbox,dev]"
	@# On every core, and our source too, since pods cannot. Some libraries ship files that fail.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib api cli evidence operator pod runtime sandbox || true
	@touch $@

# ENGINE=vllm tells it on real vLLM.
demo: setup
	@$(BIN)/python -m hack.demo $(ENGINE)

test: lint
	SPECRELEASE_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -m "not alone" -n 3 --dist loadfile
	$(BIN)/pytest -m alone tests/end_to_end hack/demo

# Builds the last release from git history, into build/upgrade.
test-upgrade: setup
	SPECRELEASE_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest tests/upgrade

# Installs vLLM into the cache, the first time.
test-vllm: setup
	SPECRELEASE_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest tests/vllm

# Boots a virtual machine, unless NODE_FLAGS name a cluster. Its --help lists them.
test-node: setup
	$(BIN)/python -m tests.node $(NODE_FLAGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

generate: setup
	$(BIN)/python -m hack.scripts.generate

# These two need a CUDA device, and no network or model.
test-gpu: setup
	$(BIN)/pytest -m gpu tests/runtime

bench-gpu: setup
	$(BIN)/python -m hack.benchmarks.gpu

# llama.cpp is compiled for this processor. PROMPTS is optional, and BENCH_FLAGS choose rows.
bench: setup
	$(BIN)/python -c "import gguf, llama_cpp" 2>/dev/null || \
		CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/pip install --quiet \
		--constraint constraints.txt --no-binary llama-cpp-python --editable ".[runtime,bench]"
	$(BIN)/python -m hack.benchmarks.cpu $(if $(PROMPTS),--prompts $(PROMPTS)) $(BENCH_FLAGS)

# TRACE names a file of arrival times, which adds the trace-driven rows.
calibrate: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m hack.calibration $(if $(TRACE),--trace "$(TRACE)")

calibrate-evaluate: setup
	$(BIN)/python -m hack.benchmarks.evaluation

# ENGINE=vllm runs it on real vLLM, and REAL_FLAGS are in its --help.
calibrate-real: setup
	$(BIN)/python -m hack.calibration.real $(ENGINE) $(REAL_FLAGS)

# PROMPTS names Spec-Bench's file of questions.
exactness soak: setup
	$(BIN)/python -m hack.benchmarks.$@ $(or $(PROMPTS),$(error give PROMPTS=FILE))

# FIRST is the first seed. A million steps take about an hour on one core.
histories: setup
	$(BIN)/python -m tests.operator.history $(or $(FIRST),0) $(or $(STEPS),1000000)

chaos: setup
	$(BIN)/python -m tests.chaos --seed $(or $(SEEDS),1 2 3 4 5) --faults 40
	$(BIN)/python -m tests.chaos.takeover

# Trains a head into the cache, the first time.
bench-head: setup
	$(BIN)/python -m hack.benchmarks.eagle3

bench-llama-cpp: setup
	$(BIN)/python -m hack.benchmarks.llama_cpp
	$(BIN)/python -m hack.benchmarks.agent

# BENCH_FLAGS choose parts, as its --help lists them.
bench-vllm: setup
	$(BIN)/python -m hack.benchmarks.vllm $(BENCH_FLAGS)
	$(BIN)/python -m hack.benchmarks.agent

engine-definitions: setup
	$(BIN)/python -m hack.scripts.extract_engines

bench-depth: setup
	$(BIN)/python -m hack.benchmarks.depth --plot build/depth.svg

bench-rollback: setup
	$(BIN)/python -m hack.benchmarks.rollback

bench-remote: setup
	$(BIN)/python -m hack.benchmarks.remote

# BUILD_FLAGS go to `buildah build`.
check-images check-release: setup
	$(BIN)/python -m tests.$(@:check-%=%) $(BUILD_FLAGS)

check-install:
	PYTHON=$(PYTHON) hack/scripts/check_install.sh
