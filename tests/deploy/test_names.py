"""Which name a client keeps for the shard that it met first, in a cluster of several hosts."""

import pytest

from replay_client import Learner
from replay_server import Server, Table
from tests.support import free_ports


@pytest.mark.slow
def test_a_shard_is_dialled_by_its_own_name_if_that_answers():
    first, second = free_ports(2)
    peers = [f"127.0.0.2:{first}", f"127.0.0.1:{second}"]  # both listen on 127.0.0.1 alone

    def kept(address):
        with Learner(address) as learner:
            return [shard.address for shard in learner.info("replay").shards]

    with (
        Server([Table("replay")], peers=peers, shard_index=0),
        Server([Table("replay")], peers=peers, shard_index=1),
    ):
        assert kept(f"localhost:{second}") == peers
        assert kept(f"localhost:{first}") == [f"localhost:{first}", peers[1]]
        everyone = [f"localhost:{first}", f"localhost:{second}"]
        assert kept(everyone) == everyone
