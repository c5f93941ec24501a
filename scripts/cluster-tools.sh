#!/usr/bin/env bash
# Put etcd, kube-apiserver, kube-scheduler and kubectl, from conda-forge, where `make test-cluster` looks for them.
set -euo pipefail
cd "$(dirname "$0")/.."
[ ! -x .tools/bin/kubectl ] || exit 0
command -v micromamba >/dev/null || { echo "micromamba is needed to install the control plane into .tools." >&2; exit 2; }
micromamba create --quiet --yes --prefix "$PWD/.tools" --override-channels --channel conda-forge \
    kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd
