# From the repository's root: docker build -f infra/Dockerfile -t clickloom:0.2.0 .
FROM python:3.14-slim-trixie AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY models /source/models
COPY featurestore /source/featurestore
COPY workers /source/workers
RUN python -m venv /opt/clickloom \
    && /opt/clickloom/bin/pip install --no-cache-dir -c /source/constraints.txt '/source[avro,protobuf]'

FROM python:3.14-slim-trixie
COPY --from=build /opt/clickloom /opt/clickloom
RUN useradd --uid 10001 --user-group --create-home clickloom \
    && install -d -o clickloom -g clickloom /project /var/cache/numba
ENV PATH=/opt/clickloom/bin:$PATH NUMBA_CACHE_DIR=/var/cache/numba PYTHONUNBUFFERED=1
USER 10001:10001
# The demo compiles the kernels. A build's /dev/shm is too small for the tables.
RUN CLICKLOOM_COUNTERS__SHARED_FOLDER=/tmp clickloom demo /tmp/demo --impressions 20000 \
    && rm -r /tmp/demo
WORKDIR /project
# A worker needs `docker run --shm-size 1g`.
CMD ["clickloom", "worker"]
