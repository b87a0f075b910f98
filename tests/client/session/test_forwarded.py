"""Clients that reach their server through a forwarded port, which may lose replies."""

import contextlib
import socket
import socketserver
import threading

import numpy as np
import pytest

from replay_client import Actor, Learner, UnavailableError
from replay_server import Server, Table
from tests.support import eventually, free_ports, raises_naming


class Forwarder(socketserver.ThreadingTCPServer):
    """Publishes a shard on another loopback port, as `docker run -p` does."""

    daemon_threads = True

    def __init__(self, port, shard_address):
        super().__init__(("127.0.0.1", port), None)
        self.address = f"127.0.0.1:{port}"
        self.connections = []
        self.loses_replies = False
        self._shard = ("127.0.0.1", int(shard_address.rpartition(":")[2]))
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, client_address):
        self.connections.append(client)
        with socket.create_connection(self._shard) as shard:
            replies = threading.Thread(target=self._pump, args=(shard, client, True), daemon=True)
            replies.start()
            self._pump(client, shard, False)
            replies.join()

    def cut_and_mend(self):
        for connection in list(self.connections):
            hang_up(connection)
        self.loses_replies = False

    def server_close(self):
        self.shutdown()
        super().server_close()

    def _pump(self, source, sink, carries_replies):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not (carries_replies and self.loses_replies):
                    sink.sendall(data)
        hang_up(sink)


def hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.layouts(1)
def test_an_insert_whose_reply_is_lost_is_stored_once(server, learner, table):
    with (
        Forwarder(free_ports(1)[0], server.address) as forwarder,
        Actor(forwarder.address) as actor,
    ):
        actor.insert(table, 0)
        actor.flush()
        forwarder.loses_replies = True
        actor.insert_batch(table, np.arange(1, 10))
        eventually(lambda: learner.info(table).inserted == 10)
        forwarder.cut_and_mend()
        actor.insert(table, 10)
        actor.flush()
        assert len(forwarder.connections) > 1
    assert learner.info(table).inserted == 11
    assert sorted(learner.sample(table, 11, replace=False).data) == list(range(11))


@pytest.mark.slow
def test_shards_are_dialled_at_their_offsets_and_missing_ports_are_named():
    ports = free_ports(6)
    published = ports[3:]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server([Table("replay")], shards=3, port=ports[0]))
        first = stack.enter_context(Forwarder(published[0], server.addresses[0]))
        with (
            Learner(first.address, connect_timeout=3) as learner,
            raises_naming(UnavailableError, *published[1:]),
        ):
            learner.info("replay")

        others = [stack.enter_context(Forwarder(published[i], server.addresses[i])) for i in (1, 2)]
        with Actor(first.address) as actor:
            actor.insert_batch("replay", np.arange(3))
            actor.flush()
            assert [shard.size for shard in actor.info("replay").shards] == [1, 1, 1]
        assert all(forwarder.connections for forwarder in others)
