#!/usr/bin/env bash
# `make train`: in the image where Docker has the NVIDIA runtime or DOCKER=1, and in .venv otherwise or with DOCKER=0.
# Usage: scripts/train.sh IMAGE RECIPE [ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."
image=$1
shift

refuse() {
    echo "$1" >&2
    exit 2
}

train_locally() {
    echo "Training in the local environment, .venv ($1)." >&2
    shift
    make --no-print-directory --silent setup >&2
    exec .venv/bin/trainer train "$@"
}

case ${DOCKER:-} in
    0) train_locally "DOCKER=0" "$@" ;;
    1 | "") ;;
    *) refuse "DOCKER is \"$DOCKER\"; expected 1 to train in the image, or 0 to train in .venv." ;;
esac
if ! runtimes=$(docker info --format '{{range $name, $_ := .Runtimes}}{{$name}} {{end}}' 2>/dev/null) ||
    [ -z "${runtimes// /}" ]; then # some clients report no error, and no runtime, when the engine is down
    [ "${DOCKER:-}" = 1 ] || train_locally "Docker does not answer" "$@"
    refuse "DOCKER=1, and Docker does not answer. Run \"docker info\" to see why, or train in .venv with DOCKER=0."
fi

# With the machine's network, a server on 127.0.0.1 is the same one as from .venv.
options=(--network host --shm-size 64g --stop-timeout 600)
if [[ " $runtimes" == *" nvidia "* ]]; then
    options+=(--gpus all)
elif [ "${DOCKER:-}" != 1 ]; then
    train_locally "Docker has no NVIDIA runtime" "$@"
elif nvidia-smi -L >/dev/null 2>&1; then
    options+=(--gpus all) # Docker may have the toolkit without its runtime, and otherwise says that it is missing
fi

echo "Training in the image $image. DOCKER=0 trains in .venv instead." >&2
make --no-print-directory build IMAGE="$image" >&2

workdir=/workspace
mounts=() targets=:

# add_mount SOURCE TARGET MODE, unless the container sees TARGET already.
add_mount() {
    local target=$2
    while [ "$target" != / ]; do
        [[ $targets != *":$target:"* ]] || return 0
        target=$(dirname "$target")
    done
    mounts+=(--volume "$(realpath "$1"):$2:$3")
    targets+=$2:
}

# see PATH MODE: let the container see a recipe's path, if that leads out of this folder.
see() {
    local source=$1 target=$1 existing
    case $1 in
        /workspace | /workspace/* | /cache/*) return ;; # the container's own names
        /*) ;;
        \~/*) source=$HOME/${1#*/} target=/home/trainer/${1#*/} ;;
        *) target=$workdir/$1 ;;
    esac
    existing=$source
    until [ -e "$existing" ]; do existing=$(dirname -- "$existing"); done
    if [[ $target == "$workdir"/* || $target == "$PWD"/* ]] && [[ $(realpath "$existing")/ == "$(pwd -P)"/* ]]; then
        return
    fi
    [ "$2" = ro ] || mkdir -p "$source" # or Docker would make it, owned by root
    [ ! -e "$source" ] || add_mount "$source" "$target" "$2"
}

user=$(id -u):$(id -g)
folder=(--user "$user" --volume "$PWD:/workspace")
[ "$PWD" = /workspace ] || folder+=(--volume "$PWD:$PWD")
see "$1" ro
if ! needs=$(docker run --rm --network none "${folder[@]}" ${mounts[@]+"${mounts[@]}"} --entrypoint python "$image" \
    -P -m trainer.cli.needs "$@" 2>&1); then
    refuse "$needs"
fi

# Variables go by name, so that no value shows in the list of processes.
for name in HF_HUB_OFFLINE CUDA_VISIBLE_DEVICES ${!NCCL_@} ${!TORCH_NCCL_@} ${!WANDB_@} ${!AWS_@} ${!MLFLOW_@}; do
    options+=(--env "$name")
done
while read -r mark kind value; do
    case $mark/$kind in
        needs/variable) options+=(--env "$value") ;;
        needs/file)
            read -r name default <<<"$value"
            file=${!name:-${default:+$HOME/$default}}
            if [ -e "$file" ]; then
                add_mount "$file" "/run/credentials/$name" ro
                options+=(--env "$name=/run/credentials/$name")
            else
                options+=(--env "$name") # a wrong path is then reported as from .venv
            fi
            ;;
        needs/same-paths) workdir=$PWD ;;
        needs/output) see "$value" rw ;;
        needs/input) see "$value" ro ;;
    esac
done <<<"$needs"

cache=${XDG_CACHE_HOME:-$HOME/.cache}
models=${HF_HOME:-$cache/huggingface} prepared=${TRAINER_CACHE:-$cache/recipe-trainer}
mkdir -p "$models" "$prepared"
add_mount "$models" /cache/huggingface rw
add_mount "$prepared" /cache/recipe-trainer rw
[ ! -t 2 ] || options+=(--tty)
exec docker run --rm "${options[@]}" "${folder[@]}" "${mounts[@]}" --workdir "$workdir" "$image" train "$@"
