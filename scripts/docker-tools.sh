#!/usr/bin/env bash
# Unpack Debian's Docker engine, a registry and debootstrap into .tools/docker. Nothing is installed, so no service starts.
set -euo pipefail
cd "$(dirname "$0")/.."
[ ! -d .tools/docker/programs ] || exit 0
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "A Docker engine for the tests needs root and Debian's packages." >&2
    exit 0 # the tests skip
fi

mkdir -p .tools/docker
cd .tools/docker
download=$(mktemp -d "$PWD/download.XXXXXX")
trap 'rm -rf "$download"' EXIT
(cd "$download" && apt-get download -qq -o APT::Sandbox::User=root docker.io containerd runc docker-registry debootstrap)
for package in "$download"/*.deb; do
    dpkg -x "$package" "$download/programs"
done
mv "$download/programs" programs
