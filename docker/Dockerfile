# From the top of the repository: docker build -f docker/Dockerfile -t replay-server .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN python -m venv /opt/replay
COPY . /src
RUN /opt/replay/bin/pip install --no-cache-dir /src

FROM build AS build-demo
RUN /opt/replay/bin/pip install --no-cache-dir "/src[demo]"

FROM ${BASE} AS runtime
# A named volume takes over the owner of /data, or of /run/replay, which is for sockets.
RUN useradd --uid 10001 --no-create-home replay && install -d -o replay -g replay /data /run/replay
ENV PATH=/opt/replay/bin:$PATH PYTHONUNBUFFERED=1
USER 10001

# The actors and the learner of compose.yaml: the server's image, plus Gymnasium.
FROM runtime AS demo
COPY --from=build-demo /opt/replay /opt/replay
CMD ["replay-server", "demo"]

FROM runtime AS server
COPY --from=build /opt/replay /opt/replay
# Published ports don't reach a container's loopback. The server asks for a token in return.
ENV REPLAY_HOST=0.0.0.0
EXPOSE 7531
COPY docker/healthcheck.py /opt/
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["replay-server"]
CMD ["serve"]
