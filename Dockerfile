# Images of samebits. docs/containers.md says how to run them.
#
#   docker build -t samebits .                       for CPUs
#   docker build -t samebits:cuda --target cuda .    for NVIDIA GPUs
#
# They run as any user but root, and write only to /cache and /tmp. torch and Triton have the versions that the
# project is tested on. Triton's is part of a GPU's fingerprint, so a rebuild must not change it by chance.

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# Process 1 ignores a signal that it has no handler for, and the server has none while it loads. So tini is process 1.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --gid 0 --home-dir /cache --no-create-home samebits \
    && install --directory --owner samebits --group 0 --mode 770 /cache
# Models go to /cache/huggingface, compiled kernels to /cache/samebits and /cache/triton.
ENV HOME=/cache XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton PYTHONUNBUFFERED=1


# The dependencies are listed apart from the wheel, so that a change to the code does not install them again.
FROM base AS build
WORKDIR /source
COPY . .
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > /requirements.txt \
    && pip wheel --no-deps --wheel-dir /wheels .


# vllm-router, for examples/fleet.
FROM base AS router
RUN pip install vllm-router==0.1.17
USER 10001
EXPOSE 8000 29000
HEALTHCHECK --interval=10s --timeout=10s --start-period=1m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readiness'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "vllm-router"]


FROM base AS server
EXPOSE 8000
# The first start downloads the model and compiles the kernels. The start period ends as soon as a check passes.
HEALTHCHECK --interval=10s --timeout=10s --start-period=1h \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "samebits", "serve", "--host", "0.0.0.0"]


# PyPI's torch brings CUDA's libraries, and the NVIDIA Container Toolkit mounts the driver's.
FROM server AS cuda
# Triton compiles a C module when it starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install torch==2.13.0 triton==3.7.1
COPY --from=build /requirements.txt /opt/samebits/
RUN pip install --requirement /opt/samebits/requirements.txt
COPY --from=build /wheels /opt/samebits/
RUN pip install --no-deps /opt/samebits/*.whl && pip check && samebits --version
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
# Without --device, a container that was given no GPU would serve from its CPU, with other bits.
ENTRYPOINT ["tini", "--", "samebits", "serve", "--host", "0.0.0.0", "--device", "cuda"]


FROM server AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch==2.13.0
COPY --from=build /requirements.txt /opt/samebits/
RUN pip install --requirement /opt/samebits/requirements.txt
COPY --from=build /wheels /opt/samebits/
RUN pip install --no-deps /opt/samebits/*.whl && pip check && samebits --version
USER 10001
