"""A forked child works, or fails at once with advice. Either way its parent goes on."""

import os

import pytest

from tests.support import run_python

PREAMBLE = """
import multiprocessing, os, sys
from replay_client import Actor, Learner, ReplayError
address, table = sys.argv[1:]

def in_child(work):
    def report():
        try:
            work()
        except ReplayError as error:
            print(error, flush=True)
    child = multiprocessing.get_context("fork").Process(target=report)
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode
"""

pytestmark = pytest.mark.layouts(1)


def run(code, server, table):
    return run_python(PREAMBLE + code, server.address, table)


def test_children_of_an_unconnected_client_write_as_different_writers(server, table, learner):
    code = """
actor = Actor(address)
for number in range(3):
    in_child(lambda: actor.insert(table, number))
actor.insert(table, 3)
"""
    assert run(code, server, table) == ""
    assert sorted(learner.sample(table, 4, replace=False).data) == [0, 1, 2, 3]


def test_a_child_gets_advice_even_if_its_parent_has_closed_its_clients(server, table, learner):
    code = """
with Actor(address) as actor:
    actor.insert(table, 0)
in_child(lambda: Actor(address).insert(table, 1))
"""
    assert "spawn" in run(code, server, table)
    assert learner.info(table).size == 1


def test_a_child_of_a_connected_client_gets_advice_and_doubles_nothing(server, table, learner):
    code = """
actor, learner = Actor(address), Learner(address)
writer = actor.writer(table)
writer.reset(0.0)
writer.step(0, 1.0, 0, False, False)
batches = learner.batches(table, 1)
next(batches)
writer.step(0, 2.0, 0, False, False)  # still unsent at the first fork
in_child(lambda: actor.writer(table))
in_child(lambda: learner.sample(table, 1))
in_child(lambda: Learner(address).info(table))
in_child(lambda: writer.step(0, 9.0, 0, False, False))
in_child(lambda: next(batches))
in_child(actor.close)
if not os.fork():
    sys.exit()  # a plain exit runs what the parent registered
assert os.wait()[1] == 0
writer.step(0, 3.0, 0, True, False)
"""
    lines = run(code, server, table).splitlines()
    assert ["spawn" in line for line in lines[:3]] == [True] * 3
    assert ["make it in the child" in line for line in lines[3:]] == [True] * 2
    assert learner.info(table).inserted == 3
    assert sorted(learner.sample(table, 3, replace=False).data["next_obs"]) == [1, 2, 3]


@pytest.mark.slow
def test_children_can_do_without_grpc_or_use_their_own_channel(server, table):
    code = """
import grpc, time

def check_health():
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=10)

actor, learner = Actor(address), Learner(address)
actor.insert(table, 0)
for number, _ in zip(range(50), learner.batches(table, 1)):
    in_child(check_health if number % 10 == 0 else lambda: time.sleep(0.002))
print(os.environ.get("GRPC_ENABLE_FORK_SUPPORT"))
"""
    environment = {k: v for k, v in os.environ.items() if k != "GRPC_ENABLE_FORK_SUPPORT"}
    assert run_python(PREAMBLE + code, server.address, table, env=environment) == "None\n"
