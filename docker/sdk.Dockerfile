# docker build -f docker/sdk.Dockerfile -t ipu-bridge-sdk .
ARG SDK_IMAGE=graphcore/poplar:3.4.0-ubuntu-20.04
FROM mambaorg/micromamba:2.0.5 AS micromamba

FROM ${SDK_IMAGE}
# Ubuntu drops superseded versions, so pinning would only break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# The image's own Python, 3.8, is too old for today's onnx.
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba
RUN micromamba create --yes --prefix /opt/ipu-bridge --channel conda-forge python=3.11 pip \
    && micromamba clean --all --yes
COPY . /source
COPY docker/with-sdk /usr/local/bin/with-sdk
# The import fails the build if the driver was skipped, or does not link.
RUN with-sdk /opt/ipu-bridge/bin/pip install --no-cache-dir "/source[generate,grpc,mpi,serve]" \
    && with-sdk /opt/ipu-bridge/bin/python -I -c "import ipu_bridge._popart"
ENV PATH=/opt/ipu-bridge/bin:$PATH
WORKDIR /models
ENTRYPOINT ["with-sdk", "ipu-bridge"]
