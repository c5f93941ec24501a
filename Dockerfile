# The layers run from the slowest-changing to the fastest, so that a change of code rebuilds only the last.
# The devel image has the compilers that Triton and flash-attn 2 need.
ARG BASE_IMAGE=nvidia/cuda:13.0.3-devel-ubuntu24.04@sha256:b7ae301dea2c162444795462ce17a05f6a516e5a75944b57af5b88540a1a2266

FROM ${BASE_IMAGE} AS libraries

# NCCL loads libibverbs and its providers at run time, and without them uses TCP between nodes.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 python3 python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1

ARG LOCKED="--require-hashes --no-deps --no-build-isolation"
COPY requirements/build.txt requirements/torch.txt /opt/locks/
RUN pip install $LOCKED -r /opt/locks/build.txt -r /opt/locks/torch.txt

COPY requirements/base.txt requirements/linear-attention.txt requirements/tasks.txt requirements/trackers.txt /opt/locks/
RUN DS_BUILD_OPS=0 pip install $LOCKED -r /opt/locks/base.txt -r /opt/locks/linear-attention.txt \
        -r /opt/locks/tasks.txt -r /opt/locks/trackers.txt

# 4 serves Hopper and later, and installs in seconds. 2 also serves Ampere and Ada, and compiles for hours.
ARG FLASH_ATTN=4
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
ARG MAX_JOBS=4
COPY requirements/flash-attn.txt requirements/flash-attn-2.txt /opt/locks/
RUN case "$FLASH_ATTN" in \
        4) pip install $LOCKED -r /opt/locks/flash-attn.txt ;; \
        2) FLASH_ATTENTION_FORCE_BUILD=TRUE pip install $LOCKED -r /opt/locks/flash-attn-2.txt ;; \
        *) echo "FLASH_ATTN is \"$FLASH_ATTN\"; expected 4 or 2." >&2; exit 2 ;; \
    esac \
    && pip check

# The folders are open to all, and USER is set, because `--user` may name an id that has no account.
RUN groupadd --gid 10001 trainer \
    && useradd --no-log-init --no-create-home --uid 10001 --gid 10001 trainer \
    && install --directory --mode=1777 /home/trainer /cache /workspace
# GKE mounts nvidia-smi under /usr/local/nvidia.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    HOME=/home/trainer \
    USER=trainer \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRAINER_CACHE=/cache/recipe-trainer \
    HF_HUB_DISABLE_TELEMETRY=1 \
    DO_NOT_TRACK=1 \
    GRADIO_ANALYTICS_ENABLED=False \
    WANDB_ERROR_REPORTING=false \
    USE_HUB_KERNELS=0 \
    PYTHONUNBUFFERED=1
WORKDIR /workspace


FROM libraries AS package
COPY . /source
RUN pip install --no-index --no-deps --no-build-isolation --root=/staged /source


FROM libraries
COPY --from=package /staged/opt/venv /opt/venv

ARG BASE_IMAGE
ARG VERSION=0.2.0
ARG IMAGE=recipe-trainer:0.2.0
ARG REVISION=unknown
LABEL org.opencontainers.image.title="recipe-trainer" \
    org.opencontainers.image.description="Fine-tune language models from short recipes." \
    org.opencontainers.image.version="$VERSION" \
    org.opencontainers.image.revision="$REVISION" \
    org.opencontainers.image.base.name="$BASE_IMAGE"
# A run's manifest records this, and it tells the trainer that it runs in this image.
ENV TRAINER_IMAGE="$IMAGE (revision $REVISION)"

USER 10001:10001
# tini reaps orphans and passes signals on; -s keeps it doing so where it is not process 1.
ENTRYPOINT ["tini", "-s", "--", "trainer"]
CMD ["--help"]
