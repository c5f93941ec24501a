#!/usr/bin/env bash
# Put Kubernetes, CoreDNS, the S3 server SeaweedFS and actionlint into .tools, from conda-forge. For the tests' node,
# unpack Debian's network plug-ins and busybox there too.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=0
for program in kubectl kubelet coredns weed actionlint; do
    [ -x ".tools/bin/$program" ] || missing=1
done
if [ "$missing" = 1 ]; then
    command -v micromamba >/dev/null || { echo "micromamba is needed to install the tools into .tools." >&2; exit 2; }
    [ -d .tools/conda-meta ] && verb=install || verb=create
    micromamba "$verb" --quiet --yes --prefix "$PWD/.tools" --override-channels --channel conda-forge \
        kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd coredns seaweedfs=4.18 actionlint
fi

# Without these, the tests that need a node skip.
if [ ! -d .tools/node ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    download=$(mktemp -d "$PWD/.tools/download.XXXXXX")
    trap 'rm -rf "$download"' EXIT
    (cd "$download" && apt-get download -qq -o APT::Sandbox::User=root containernetworking-plugins busybox-static)
    for package in "$download"/*.deb; do
        dpkg -x "$package" "$download/node"
    done
    mv "$download/node" .tools/node
fi
