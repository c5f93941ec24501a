#!/usr/bin/env bash
# Run a Docker engine that has a network of its own. engine.py starts this in new mount and process namespaces.
# Usage: engine.sh DATA_FOLDER RUNTIME_FOLDER
set -euo pipefail
data=$1 runtime=$2

if [ "${3:-}" != isolated ]; then
    mount -t tmpfs tmpfs /run
    touch /run/machine-network
    mount --bind /proc/self/ns/net /run/machine-network
    exec unshare --net "$0" "$data" "$runtime" isolated
fi
ip link set lo up

cat >/run/containerd.toml <<END
version = 2
root = "$runtime/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
containerd --config /run/containerd.toml &

# A build has to fetch packages. dockerd calls runc itself for a build's steps only, so with this runc the steps of
# `docker build --network host` use the machine's network, and containers do not.
mkdir /run/build
printf '#!/bin/sh\nexec nsenter --net=/run/machine-network "%s" "$@"\n' "$(command -v runc)" >/run/build/runc
chmod +x /run/build/runc

PATH=/run/build:$PATH dockerd --config-file "$runtime/docker.json" --containerd /run/containerd/containerd.sock \
    --data-root "$data" --host "unix://$runtime/docker.sock" --storage-driver overlay2 --cgroup-parent trainer-tests \
    --iptables=false --ip-masq=false --userland-proxy=false --oom-score-adjust 0 --shutdown-timeout 1 &
wait $! # as process 1, which takes all the others with it when it ends
