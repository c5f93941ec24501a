RECIPE ?= quickstart
BIN := .venv/bin
export PYTHON

.DEFAULT_GOAL := help
.PHONY: help setup train test lint lock bench gpu-check

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: .venv/.base ## Create .venv from the lock files, with .venv/bin/trainer

.venv/.base: pyproject.toml requirements/base.txt requirements/torch.txt
	@scripts/setup.sh
	@touch $@

.venv/.dev: .venv/.base requirements/dev.txt requirements/trackers.txt
	@scripts/setup.sh dev trackers
	@touch $@

train: .venv/.base ## Train RECIPE=quickstart; SMOKE=1 runs a miniature; ARGS="key=value ..." overrides keys
	$(BIN)/trainer train $(RECIPE) $(if $(filter-out 0,$(SMOKE)),--smoke) $(ARGS)

test: .venv/.dev ## Run the tests that need no GPU
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: .venv/.dev ## Write requirements/*.txt again; ARGS=--upgrade moves the unpinned packages
	$(BIN)/python scripts/lock.py $(ARGS)

bench: .venv/.base ## Time optimizer steps beside TRL, on ARGS="FILE..." or the files in TRAINER_SHARED
	$(BIN)/python -m benchmarks.steps $(ARGS)

gpu-check: ## Run the GPU tests offline and write gpu-check.json
	@nvidia-smi -L >/dev/null 2>&1 || { echo "gpu-check needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 2; }
	@$(MAKE) --no-print-directory .venv/.dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu --report-json gpu-check.json $(ARGS)
