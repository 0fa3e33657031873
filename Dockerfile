# The NVIDIA Container Toolkit mounts the driver, and wheels bring the rest of CUDA.
ARG BASE=python:3.11-slim
FROM ${BASE} AS build
# cuda12 suits drivers older than 580. Add torch for POST /compare, and cluster for Dask.
ARG EXTRAS=cuda13,onnx
# Further requirements, such as the PyTorch that your own code runs on: torch==2.13.0
ARG PINS=""
WORKDIR /build
COPY pyproject.toml README.md LICENSE ./
COPY approximations approximations
COPY gpu gpu
COPY service service
COPY ulpgate ulpgate
RUN python -m venv /opt/ulpgate
RUN /opt/ulpgate/bin/pip install --no-cache-dir ".[${EXTRAS}]" ${PINS}

FROM ${BASE}
# For candidates in C and C++, and for the launchers that Triton compiles.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/ulpgate /opt/ulpgate
RUN useradd --uid 10001 --create-home ulpgate && install -d -o ulpgate -g ulpgate /data
ENV PATH=/opt/ulpgate/bin:$PATH
# GKE mounts the driver here, and does not tell the dynamic loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV CUPY_CACHE_IN_MEMORY=1
# Variables and not flags, since a flag would win over what an operator sets.
ENV ULPGATE_HOST=0.0.0.0
ENV ULPGATE_DATA=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30s CMD ["python", "-m", "ulpgate.service.health_check"]
CMD ["ulpgate", "serve"]
