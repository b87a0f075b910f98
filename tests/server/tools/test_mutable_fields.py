"""Fields that were written back, in the config file and in every tool."""

import json

import numpy as np
from typer.testing import CliRunner

from replay_client import Actor, Episodes, Learner
from replay_common.chunks import MIN_ROW_BYTES
from replay_server import Server
from replay_server.cli import make_app
from replay_server.cli.serve_settings import server_arguments
from tests.contract.views.plain import insert
from tests.support import assert_identical, episode

CONFIG = """
port = 0
shards = 2
[tables.steps]
mutable = ["extras.latent", "reward"]
[tables.steps_again]
mutable = ["reward"]
[tables.items]
mutable = ["x"]
[tables.items_again]
"""


def test_the_config_file_and_the_tools(tmp_path):
    def command(*args):
        done = CliRunner().invoke(make_app(), [*map(str, args), "--address", server.address])
        assert done.exit_code == 0, done.output
        return done.stdout

    (config := tmp_path / "replay.toml").write_text(CONFIG)
    with (
        Server(**server_arguments(config, {})) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
    ):
        frames = np.zeros((2, MIN_ROW_BYTES), np.uint8)
        actor.insert_batch("items", {"n": np.arange(2), "x": frames})
        insert(actor, "steps", episode(0, 2) | {"extras": {"latent": frames}})
        batch = learner.sample("steps", 2, replace=False)
        written = {"reward": 70 + batch.data["obs"], "extras": {"latent": frames + 7}}
        learner.update("steps", batch.keys, written)
        batch = learner.sample("items", 2, replace=False)
        learner.update("items", batch.keys, {"x": frames + 40 + np.uint8(batch.data["n"])[:, None]})
        learner.flush()

        for name, path in [("steps", tmp_path / "steps"), ("items", tmp_path / "items.npz")]:
            command("export", name, path)
            command("import", f"{name}_again", path)
        data = learner.sample("steps_again", 1, view=Episodes(packed=True)).data
        assert_identical(data["reward"], np.float32([70, 71]))
        assert_identical(data["extras"], {"latent": frames + 7})
        data = learner.sample("items_again", 2, replace=False).data
        assert (data["x"] == 40 + data["n"][:, None]).all()

        [rewards] = [line for line in command("peek", "steps").splitlines() if "reward" in line]
        assert {"70", "71", "70.5"} <= set(rewards.split())
        tables = {each["name"]: each for each in json.loads(command("info", "--json"))["tables"]}
        assert tables["steps"]["size"] == tables["items"]["size"] == 2
        assert tables["items"]["bytes"] > frames.nbytes > tables["items_again"]["bytes"]
