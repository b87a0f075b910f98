# Every target sets up what it needs, in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The code generator needs an old protobuf, so it lives apart.
PROTOC_VENV := .venv-protoc
PROTOS_OUT ?= .
PROTOC = $(PROTOC_VENV)/bin/python -m grpc_tools.protoc \
	--python_out=$(PROTOS_OUT) --pyi_out=$(PROTOS_OUT)

.PHONY: help demo test bench lint protos clean

help:
	@echo "make demo     run shards, actors and a learner on this machine"
	@echo "make test     run the tests"
	@echo "make bench    measure speed and memory; ARGS=--help lists the options"
	@echo "make lint     check style, types and import rules"
	@echo "make protos   generate the message classes from protos/"
	@echo "make clean    remove the virtual environments"

demo: $(VENV)/extra-demo
	$(BIN)/replay-server demo

# Without bytecode, every worker and many of their children would compile the same source.
test: $(VENV)/extra-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal -m "not torch and not slow and not netns"

bench: $(VENV)/extra-bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/extra-lint $(VENV)/extra-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Code from a newer generator refuses to load beside the oldest protobuf that we allow.
protos: $(PROTOC_VENV)/installed
	$(PROTOC) -Ireplay_common/wire=protos replay_common/wire/replay.proto
	$(PYTHON) scripts/private_pool.py $(PROTOS_OUT)/replay_common/wire/replay_pb2.py
	$(PROTOC) -Ireplay_server/rpc=protos replay_server/rpc/standard.proto

clean:
	rm -rf .venv .venv-*

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed: name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/extra-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

$(PROTOC_VENV)/installed:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet grpcio-tools==1.62.3 "setuptools<80"
	@touch $@
