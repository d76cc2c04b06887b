# docker build --target operator -t specrelease-operator:0.1.0 .
# docker build --target agent -t specrelease-agent:0.1.0 .
# docker build --target runtime -t specrelease-runtime:0.1.0 .
# The base may be any Debian or Ubuntu image with Python 3.11 or later.
ARG BASE=python:3.12-slim

FROM ${BASE} AS compiler
RUN headers=$(python3 -c "import sysconfig; print(sysconfig.get_path('include'))") \
    && apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
        $(test -f "$headers/Python.h" || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/*

# Libraries come before our source, so that a change to it installs none of them again.
FROM compiler AS environment
ENV PATH=/opt/specrelease/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/specrelease

FROM environment AS requirements
COPY pyproject.toml constraints.txt hack/images/requirements.py /src/
RUN python /src/requirements.py /src/pyproject.toml /requirements && cp /src/constraints.txt /requirements

FROM environment AS package
COPY . /src
RUN touch /src/README.md && pip install --no-deps --prefix /package /src

FROM environment AS operator-files
COPY --from=requirements /requirements/operator.txt /tmp/
RUN pip install --no-compile --requirement /tmp/operator.txt
COPY --from=package /package /opt/specrelease
COPY hack/images/distil.py /tmp/
RUN python /tmp/distil.py operator /image

FROM environment AS agent-files
COPY --from=requirements /requirements/agent.txt /tmp/
RUN pip install --no-compile --requirement /tmp/agent.txt
COPY --from=package /package /opt/specrelease
COPY hack/images/distil.py /tmp/
RUN python /tmp/distil.py agent /image

FROM scratch AS operator
COPY --from=operator-files /image /
ENV PATH=/opt/specrelease/bin PYTHONUNBUFFERED=1 USER=specrelease HOME=/tmp
USER 65532:65532
CMD ["python", "-m", "specrelease_operator.main"]

# Beside a stock engine: the agent, its init container and its sealing Job.
FROM scratch AS agent
COPY --from=agent-files /image /
ENV PATH=/opt/specrelease/bin PYTHONUNBUFFERED=1 USER=specrelease HOME=/tmp
USER 65532:65532
EXPOSE 8000
CMD ["python", "-m", "specrelease_pod.agent"]

# The compiler stays, because Triton builds its launcher when it first meets a GPU.
FROM environment AS runtime-libraries
COPY --from=requirements /requirements/runtime.txt /requirements/constraints.txt /opt/specrelease/
RUN pip install --constraint /opt/specrelease/constraints.txt --requirement /opt/specrelease/runtime.txt

# It can be the agent too.
FROM runtime-libraries AS runtime
COPY --from=package /package /opt/specrelease
# The user has no entry in /etc/passwd, and torch asks for its name.
ENV PYTHONUNBUFFERED=1 USER=specrelease HOME=/tmp
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
EXPOSE 8000
CMD ["python", "-m", "specrelease_runtime.pod"]
