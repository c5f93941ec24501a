#!/usr/bin/env bash
# Prepare namespaces in which a Kubernetes node can run without touching the machine's network, files or kernel
# settings, and hold them open. node.py starts this as process 1 of new network, mount and process namespaces.
# Usage: node.sh FOLDER BRIDGE_ADDRESS
set -euo pipefail
folder=$1 address=$2

for path in /run /var/log /var/lib; do
    mount -t tmpfs tmpfs "$path"
done

# The kubelet would write these for the whole machine. With protectKernelDefaults it only reads them, from plain files.
while read -r setting value; do
    echo "$value" >"/run/${setting//\//-}"
    mount --bind "/run/${setting//\//-}" "/proc/sys/$setting"
done <<END
vm/overcommit_memory 1
vm/panic_on_oom 0
kernel/panic 10
kernel/panic_on_oops 1
kernel/keys/root_maxkeys 1000000
kernel/keys/root_maxbytes 25000000
END
mount --make-rshared / # within this namespace alone: unshare has cut it off from the machine's

ip link set lo up
ip link add pods type bridge
ip address add "$address/24" dev pods
ip link set pods address 02:00:00:00:00:01 up # or it would change with the pods that come and go

touch "$folder/ready"
cat || true # until the tests end, however they do. Meanwhile this shell reaps orphans
