name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      TRAINER_SHARED: ${{ github.workspace }}/../shared
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install Slurm and shellcheck
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends shellcheck slurm-client slurmctld slurmd
      - name: Fetch Kubeflow's definitions
        run: |
          mkdir -p "$TRAINER_SHARED/crds"
          cd "$TRAINER_SHARED/crds"
          source=https://raw.githubusercontent.com/kubeflow/trainer
          curl --fail --silent --show-error --remote-name "$source/v1.9.4/manifests/base/crds/kubeflow.org_pytorchjobs.yaml"
          for kind in clustertrainingruntimes trainingruntimes trainjobs; do
            curl --fail --silent --show-error --remote-name "$source/v2.3.0/manifests/base/crds/trainer.kubeflow.org_$kind.yaml"
          done
      - name: Lint
        run: |
          shellcheck .ci/run scripts/*.sh tests/docker/*.sh
          make lint lint-image lint-workflows docs
      # The public data files are not here, so CI is unset, and the tests that read them skip and say so.
      - name: Test
        run: env -u CI make test test-wide
      - name: Test on a control plane, Slurm and S3
        run: sudo --preserve-env=TRAINER_SHARED env "PATH=$PATH" make test-cluster
