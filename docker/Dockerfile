# docker build -f docker/Dockerfile --target cpu -t mgpu:cpu .
# docker build -f docker/Dockerfile --target cuda -t mgpu:cuda .

ARG BASE=docker.io/library/debian:bookworm-slim
# Only compiles Horovod. The CUDA libraries in the image come from TensorFlow's wheels, which are for 12.9.
ARG TOOLKIT=docker.io/nvidia/cuda:12.9.1-devel-ubuntu24.04

FROM ${TOOLKIT} AS toolkit

FROM ${BASE} AS system
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv tini \
 && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/mgpu/bin:$PATH

FROM system AS compilers
RUN apt-get update && apt-get install -y --no-install-recommends cmake g++ make python3-dev
RUN python3 -m venv /opt/mgpu
COPY docker/loopback.c /tmp/
RUN gcc -O2 -Wall -Werror -shared -fPIC -o /opt/mgpu/lib/loopback.so /tmp/loopback.c
# An empty mgpu brings its dependencies, in a layer that outlasts changes to the source.
COPY setup.py /empty/
RUN mkdir /empty/launcher && touch /empty/README.md

FROM compilers AS cpu-build
RUN --mount=type=cache,target=/root/.cache pip install /empty
COPY . /source
RUN --mount=type=cache,target=/root/.cache pip install /source && mgpu doctor --install-horovod

FROM compilers AS cuda-build
RUN --mount=type=cache,target=/root/.cache pip install '/empty[cuda]'
COPY . /source
ARG HOROVOD_BUILD_CUDA_CC_LIST=60,70,80,90
RUN --mount=type=cache,target=/root/.cache \
    --mount=type=bind,from=toolkit,source=/usr/local/cuda-12.9,target=/usr/local/cuda \
    pip install /source && mgpu doctor --install-horovod

FROM system AS runtime
# Both folders are open to all, so that any --user can write to them.
RUN useradd --uid 1000 --user-group --no-create-home mgpu && install -d -m 1777 /home/mgpu /work
ENV HOME=/home/mgpu
WORKDIR /work
# Process 1 ignores any signal that it has no handler for, so tini takes that place and passes them on.
ENTRYPOINT ["tini", "-s", "--", "mgpu"]
CMD ["--help"]

FROM runtime AS cuda
# Without the verbs library and the adapters' providers, NCCL silently takes sockets in place of InfiniBand.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-build /opt/mgpu /opt/mgpu
RUN echo /opt/mgpu/lib/loopback.so > /etc/ld.so.preload
# Some Kubernetes services mount the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000

FROM runtime AS cpu
COPY --from=cpu-build /opt/mgpu /opt/mgpu
RUN echo /opt/mgpu/lib/loopback.so > /etc/ld.so.preload
USER 1000
