PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin

.PHONY: demo test test-integration stress fuzz lint bench gpu-check

demo: .venv/.ready
	$(BIN)/python examples/demo.py

# Idle OpenMP threads would otherwise spin on the cores of the other test processes.
test: .venv/.ready
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-integration: .venv/.ready .envs/vllm/.ready .envs/sglang/.ready .envs/servers/.ready
	$(BIN)/python -m pytest tests/integration

MINUTES ?= 5
stress: .venv/.ready .envs/servers/.ready
	$(BIN)/python -m tests.stress --minutes $(MINUTES) --valkey

fuzz: SECONDS_EACH ?= 60
fuzz: .venv/.ready
	$(BIN)/python -m tests.fuzz --seconds $(SECONDS_EACH) $(ONLY)

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.ready .envs/vllm/.ready .envs/sglang/.ready .envs/servers/.ready
	$(BIN)/python -m benchmarks $(ONLY)

# Installs nothing: a GPU machine may have its own torch and no network.
gpu-check: RUN = PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} HF_HUB_OFFLINE=1 \
	timeout --verbose 190 $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(RUN) -m pytest tests/gpu
	$(RUN) -m benchmarks gpu
	$(RUN) -m benchmarks gpu_transformers

.venv/.ready: envs/dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement $< --editable .
	touch $@

# For the dashboard's test. This needs micromamba, or another conda as CONDA.
test-integration: .envs/prometheus/.ready
.envs/prometheus/.ready:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge prometheus=2.34.0
	touch $@

# Valkey and SeaweedFS. This needs micromamba, or another conda as CONDA.
.envs/servers/.ready: envs/servers.txt
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --file $<
	touch $@

# The engines and the peers, each with its own pins, apart from the development set.
.envs/%/.ready: envs/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $< --editable .
	touch $@
