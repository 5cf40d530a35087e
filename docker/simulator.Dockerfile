# docker build -f docker/simulator.Dockerfile -t ipu-bridge .
FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/ipu-bridge \
    && /opt/ipu-bridge/bin/pip install --no-cache-dir "/source[generate,grpc,serve]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/ipu-bridge /opt/ipu-bridge
ENV PATH=/opt/ipu-bridge/bin:$PATH
WORKDIR /models
ENTRYPOINT ["ipu-bridge"]
