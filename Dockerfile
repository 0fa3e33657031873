# The NVIDIA Container Toolkit mounts the driver, and wheels bring the rest of CUDA.
FROM python:3.11-slim AS build
# cuda12 suits drivers older than 580. Add cluster for Dask: --build-arg EXTRAS=cuda12,cluster
ARG EXTRAS=cuda13
WORKDIR /build
COPY pyproject.toml README.md LICENSE ./
COPY approximations approximations
COPY gpu gpu
COPY service service
COPY ulpgate ulpgate
RUN python -m venv /opt/ulpgate
RUN /opt/ulpgate/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/ulpgate /opt/ulpgate
RUN useradd --uid 10001 --create-home ulpgate && install -d -o ulpgate -g ulpgate /data
ENV PATH=/opt/ulpgate/bin:$PATH
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV CUPY_CACHE_IN_MEMORY=1
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30s CMD ["python", "-c", "import urllib.request as http; http.build_opener(http.ProxyHandler({})).open('http://127.0.0.1:8000/healthz', timeout=5)"]
CMD ["ulpgate", "serve", "--host", "0.0.0.0", "--port", "8000", "--data", "/data"]
