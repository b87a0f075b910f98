"""Clients that reach their server through forwarded ports, as `docker run -p` makes them."""

import contextlib

import numpy as np
import pytest

from replay_client import Actor, Learner, UnavailableError
from replay_server import Server, Table
from tests.support import free_ports, raises_naming
from tests.support.proxy import Proxy


@pytest.mark.slow
def test_shards_are_dialled_at_their_offsets_and_missing_ports_are_named():
    ports = free_ports(6)
    published = ports[3:]
    with contextlib.ExitStack() as stack:
        stack.enter_context(Server([Table("replay")], shards=3, port=ports[0]))
        first = stack.enter_context(contextlib.closing(Proxy(published[0], ports[0])))
        with (
            Learner(first.address, connect_timeout=3) as learner,
            raises_naming(UnavailableError, *published[1:]),
        ):
            learner.info("replay")

        for index in 1, 2:
            stack.callback(Proxy(published[index], ports[index]).close)
        with Actor(first.address, transport="grpc") as actor:
            actor.insert_batch("replay", np.arange(3))
            actor.flush()
            assert [shard.size for shard in actor.info("replay").shards] == [1, 1, 1]
