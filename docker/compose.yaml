# The demo in containers: a server with two shards, three actors on CartPole, and a learner.
#
#   export REPLAY_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex())')
#   docker compose -f docker/compose.yaml up --build --exit-code-from learner
name: replay

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args:
    BASE: ${BASE:-python:3.12-slim}

x-token: &token ${REPLAY_TOKEN:?set it to a secret of your choice}

x-client: &client
  build:
    <<: *build
    target: demo
  init: true
  environment:
    REPLAY_ADDRESS: server:7531
    REPLAY_TOKEN: *token
    REPLAY_SOCKET_DIR: /run/replay
    OPENBLAS_NUM_THREADS: "1"  # The network is too small to gain from more.
  volumes:
    - sockets:/run/replay  # Without it, steps and batches go over gRPC.
  depends_on:
    server:
      condition: service_healthy

services:
  server:
    build:
      <<: *build
      target: server
    command: [serve, --config, /etc/replay/tables.toml]
    environment:
      REPLAY_SHARDS: "2"
      REPLAY_SOCKET_DIR: /run/replay
      REPLAY_ADMIN_TOKEN: ${REPLAY_ADMIN_TOKEN:-}  # Without one, nobody can change the tables.
      REPLAY_TOKEN: *token
    ports:
      - 127.0.0.1:7531-7532:7531-7532  # One for each shard.
    volumes:
      - ../replay_server/demo/tables.toml:/etc/replay/tables.toml:ro,z
      - sockets:/run/replay

  actor:
    <<: *client
    command: [python, -m, replay_server.demo.actor]
    deploy:
      replicas: 3

  learner:
    <<: *client
    command: [python, -m, replay_server.demo.learner]

volumes:
  sockets:
