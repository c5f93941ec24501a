BIN := .venv/bin
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' trainer/version.py)
REPOSITORY = $(if $(REGISTRY),$(REGISTRY:/=)/)recipe-trainer
# The tag names what goes into the image, so that no node can hold another image under it.
TAG = $(VERSION)-$(shell scripts/content-hash.sh FLASH_ATTN=$(FLASH_ATTN) $(BUILD_ARGS))
IMAGE = $(REPOSITORY):$(TAG)
# Always the latest build, which the manifests under k8s/ name. A TAG of your own leaves it alone.
MOVING = $(if $(filter file,$(origin TAG)),$(REPOSITORY):$(VERSION))
FLASH_ATTN = 4
SMOKE_FLAG = $(if $(filter-out 0,$(SMOKE)),--smoke)
export PYTHON

.DEFAULT_GOAL := help
.PHONY: help setup train test test-wide test-slow test-cluster test-docker lint lint-workflows lint-image lock docs reference manifests image-name build push deploy bench soak gpu-check

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: .venv/.base ## Create .venv from the lock files, with .venv/bin/trainer

.venv/.base: pyproject.toml $(addprefix requirements/,base.txt torch.txt flash-attn.txt linear-attention.txt)
	@scripts/setup.sh
	@touch $@

.venv/.dev: .venv/.base requirements/dev.txt requirements/trackers.txt
	@scripts/setup.sh dev trackers
	@touch $@

train: ## Train RECIPE=quickstart, in the image where Docker has GPUs or with DOCKER=1; SMOKE=1 runs a miniature; ARGS="key=value ..."
	@scripts/train.sh $(IMAGE) $(or $(RECIPE),quickstart) $(SMOKE_FLAG) $(ARGS)

test: .venv/.dev ## Run the tests that need no GPU
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-wide: .venv/.dev ## Run the slow tests that CI runs: each objective on two ranks, and every architecture
	$(BIN)/pytest -m ci -n 2 --dist worksteal $(ARGS)

test-slow: .venv/.dev ## Run the tests that start many launchers or the real model
	$(BIN)/pytest -m slow -n 2 --dist worksteal $(ARGS)

test-cluster: .venv/.dev ## Test the jobs on a Kubernetes control plane, a Slurm and an S3 server, all on loopback
	@scripts/docker-tools.sh
	@scripts/cluster-tools.sh
	$(BIN)/pytest -n 2 --dist loadfile tests/cluster/live $(ARGS)

test-docker: .venv/.dev ## Build the image on a stand-in base, and test it in a Docker engine of the tests' own
	@scripts/docker-tools.sh
	$(BIN)/pytest -rsfE tests/docker $(ARGS)

lint: .venv/.dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-workflows: ## Run actionlint on GitHub's workflows
	@scripts/cluster-tools.sh
	.tools/bin/actionlint .github/workflows/*.yaml

lint-image: .venv/.dev ## Run hadolint, and check that the lock files match pyproject.toml
	$(BIN)/hadolint Dockerfile
	$(BIN)/python scripts/lock.py --check

lock: .venv/.dev ## Write requirements/*.txt again; ARGS=--upgrade moves the unpinned packages
	$(BIN)/python scripts/lock.py $(ARGS)

docs: .venv/.dev ## Build the manual into site/; a broken link or a page that no menu lists fails it
	$(BIN)/mkdocs build --strict

reference: .venv/.base ## Write the manual's lists of recipe keys and of commands again
	$(BIN)/python scripts/reference.py

manifests: .venv/.base ## Write k8s/ again
	$(BIN)/python scripts/manifests.py

image-name: ## Print the name that `make build` gives the image
	@echo $(IMAGE)

build: ## Build the image, tagged by its content and by the version; FLASH_ATTN=2 for GPUs before Hopper
	docker build --platform linux/amd64 --tag $(IMAGE) $(if $(MOVING),--tag $(MOVING)) \
		--build-arg FLASH_ATTN=$(FLASH_ATTN) --build-arg VERSION=$(VERSION) --build-arg IMAGE=$(IMAGE) \
		--build-arg REVISION=$(shell git describe --always --dirty --abbrev=12 2>/dev/null || echo unknown) $(BUILD_ARGS) .

push: ## Build the image, and push it to REGISTRY=registry.example.com/team
	@[ -n "$(REGISTRY)" ] || { echo "Name your registry: REGISTRY=registry.example.com/team" >&2; exit 2; }
	@$(MAKE) --no-print-directory build
	$(if $(MOVING),docker push $(MOVING))
	docker push $(IMAGE)

deploy: push .venv/.base ## Push the image, and submit RECIPE=zen-coder-flash by the image's digest; ARGS="--pool gke ..."
	@pinned=$$(docker inspect --format '{{range .RepoDigests}}{{println .}}{{end}}' $(IMAGE) \
		| grep -F -m 1 '$(REPOSITORY:docker.io/%=%)@sha256:') || { echo "Docker has no digest of $(IMAGE)." >&2; exit 1; }; \
	echo "Deploying $$pinned" >&2; \
	$(BIN)/trainer k8s submit $(or $(RECIPE),zen-coder-flash) --image "$$pinned" $(SMOKE_FLAG) $(ARGS)

bench: .venv/.base ## Run the benchmarks of speed, or the one that ARGS names
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev ## Kill a two-rank run again and again, and compare its result with an unbroken one
	$(BIN)/python scripts/soak.py $(ARGS)

gpu-check: ## Run the GPU tests offline and write gpu-check.json
	@nvidia-smi -L >/dev/null 2>&1 || { echo "gpu-check needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 2; }
	@$(MAKE) --no-print-directory .venv/.dev
	@rm -f gpu-check.json
	export HF_HUB_OFFLINE=1; check="$(BIN)/pytest -m gpu --report-json gpu-check.json"; \
	$$check -k bench $(ARGS) tests/gpu; timed=$$?; \
	$$check -k 'not bench' -n auto --maxprocesses 6 $(ARGS) tests/gpu && exit $$timed
