# docker build --target operator -t specrelease-operator:0.1.0 .
# docker build --target runtime -t specrelease-runtime:0.1.0 .
# The base may be any Debian or Ubuntu image with Python 3.11 or later.
ARG BASE=python:3.12-slim

FROM ${BASE} AS compiler
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM compiler AS build
RUN python3 -m venv /opt/specrelease
COPY . /src
RUN /opt/specrelease/bin/pip install --no-cache-dir /src

FROM build AS build-runtime
RUN /opt/specrelease/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[runtime]"

FROM ${BASE} AS operator
COPY --from=build /opt/specrelease /opt/specrelease
ENV PATH=/opt/specrelease/bin:$PATH PYTHONUNBUFFERED=1 USER=specrelease
USER 65532:65532
CMD ["python", "-m", "specrelease_operator.main"]

# The compiler stays, because Triton builds its launcher when it first meets a GPU.
FROM compiler AS runtime
COPY --from=build-runtime /opt/specrelease /opt/specrelease
# The user has no entry in /etc/passwd, and torch asks for its name.
ENV PATH=/opt/specrelease/bin:$PATH PYTHONUNBUFFERED=1 USER=specrelease HOME=/tmp
USER 65532:65532
EXPOSE 8000
CMD ["python", "-m", "specrelease_runtime.pod"]
