"""A cluster of hosts, one of which drops off the network and comes back."""

import pytest

from tests.deploy.training import Training
from tests.support import eventually
from tests.support.command import COMMAND
from tests.support.keys import TOKEN
from tests.support.network import Network


@pytest.mark.netns
@pytest.mark.timeout(300)
def test_no_item_is_lost_or_doubled_when_a_shard_is_cut_off_and_comes_back(tmp_path):
    with Network(tmp_path) as network:
        shards = [network.add(f"shard{index}") for index in range(3)]
        flags = ["--host", "0.0.0.0", "--table", "replay:prioritized:1000000"]
        flags += ["--peers", ",".join(shard.ip for shard in shards)]
        for index, shard in enumerate(shards):
            shard.serve(*COMMAND, "serve", *flags, "--shard-index", index, REPLAY_TOKEN=TOKEN)
        # The clients know only the shard that will go.
        training = Training(network, actors=2, REPLAY_ADDRESS=shards[1].ip, REPLAY_TOKEN=TOKEN)
        training.until_every_actor_is_heard()
        training.until_growing([0, 1, 2])

        told = len(shards[0].log)
        shards[1].cut_off()
        training.until_growing([0, 2])
        lost = f"shard 1 at {shards[1].ip}:7531"
        eventually(lambda: all(f"{lost} is down" in actor.log for actor in training.actors))
        eventually(lambda: f"can't talk to {lost}" in shards[0].log[told:])
        training.until_growing([0, 2])

        shards[1].plug_in()
        training.until_growing([0, 1, 2])
        eventually(lambda: f"{lost} answers again" in shards[0].log[told:])
        training.finish()
