"""Wrote pickles/. The tests use its values, and it is never run again: those files are history.

It ran as `python make_pickles.py FOLDER` on the code of a8dca97. NumPy was 1.26, whose pickles
NumPy 2 reads, while the reverse is not always so.
"""

import collections
import gzip
import pickle
import sys
from pathlib import Path

import numpy as np
from gymnasium import spaces

import replay_client as client
from replay_server import Server, Table
from replay_server.integrations.buffer import ReplayBuffer

PORT, TOKEN, SEED = 15151, "released-5d41402abc4b2a76", 11
NUMBER = spaces.Box(-1000, 1000, (1,))
NESTED = spaces.Dict(at=NUMBER, room=spaces.Discrete(200))
FRAME = spaces.Box(0, 255, (48, 48), np.uint8)  # large enough to be compressed
CHOICE = spaces.Discrete(200)
BUFFERS = {
    "box": (NUMBER, {}),
    "dict": (NESTED, {}),
    "n_steps": (NUMBER, {"n_steps": 2, "gamma": 0.5}),
}
ERRORS = ["Replay", "InvalidInput", "ReplayTimeout", "Unavailable", "Unauthorized"]


def add(buffer, step):
    """Two environments count from 0 and 100. They terminate at 3, and time out at 104."""
    at = np.array([step, 100 + step])

    def seen(at):
        if buffer.observation_space == FRAME:
            return np.full((2, *FRAME.shape), at[:, None, None], np.uint8)
        return {"at": at, "room": at} if buffer.observation_space == NESTED else at

    infos = [{}, {"TimeLimit.truncated": step == 4}]
    buffer.add(seen(at), seen(at + 1), at, 2 * at, [step == 3, step == 4], infos)


def filled(buffer):
    """Seven adds, of which a buffer of 10 keeps the last five."""
    for step in range(7):
        add(buffer, step)
    return buffer


def dataset(learner):
    from replay_client.integrations.torch import ReplayDataset

    return ReplayDataset(learner, "ours", 3, prefetch=1, view=client.Transitions(2, 0.5))


def pickles():
    with filled(ReplayBuffer(10, NUMBER, CHOICE, None, 2)) as buffer:
        yield "buffer", buffer
    with filled(ReplayBuffer(10, FRAME, CHOICE, None, 2)) as buffer:
        yield "frames", buffer
    address = f"127.0.0.1:{PORT}"
    yield "shared_buffer", ReplayBuffer(10, NUMBER, CHOICE, None, 2, address=address, table="ours")

    tls = client.TLS(ca="ca.pem", cert=Path("cert.pem"), key="key.pem")
    yield "tls", tls
    options = {"token": TOKEN, "tls": tls, "connect_timeout": 20}
    yield "actor", client.Actor(address, **options)
    yield "learner", client.Learner(address, **options, seed=SEED)
    yield "dataset", dataset(client.Learner(address))
    yield "transitions", client.Transitions(2, 0.5, 2)
    yield "sequences", client.Sequences(2, pad=True, past=1, period=2, extras="first")
    yield "episodes", client.Episodes(packed=True)
    yield "errors", [getattr(client, f"{name}Error")(f"why {name}") for name in ERRORS]

    table = Table("items", "prioritized", 4, max_bytes="1MB", alpha=1)
    yield "table", table
    with (
        Server([table]) as server,
        client.Actor(server.address) as actor,
        client.Learner(server.address) as learner,
    ):
        actor.insert("items", {"point": collections.namedtuple("Point", "x y")(1.5, 2)})
        actor.flush()
        anneal = client.Anneal(0.2, 1, 4)
        yield "batch", learner.sample("items", 2, beta=anneal)
        yield "anneal", anneal
        yield "info", learner.info("items")


def save_with_sb3(folder):
    from stable_baselines3 import DQN

    from replay_server.integrations import sb3

    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=50,
        learning_starts=10,
        policy_kwargs={"net_arch": [2]},
        replay_buffer_class=sb3.ReplayBuffer,
        replay_buffer_kwargs={"n_steps": 2, "gamma": 0.5},
    )
    with model.replay_buffer:
        model.learn(20).save(folder / "model.zip")
    for name, (space, options) in BUFFERS.items():
        with filled(sb3.ReplayBuffer(10, space, CHOICE, "cpu", 2, **options)) as buffer:
            model.replay_buffer = buffer
            model.save_replay_buffer(folder / f"sb3_{name}.pkl")


if __name__ == "__main__":
    for name, value in pickles():
        saved = pickle.dumps(value)
        if name == "frames":
            Path(sys.argv[1], "frames.pkl.gz").write_bytes(gzip.compress(saved, mtime=0))
        else:
            Path(sys.argv[1], f"{name}.pkl").write_bytes(saved)
    save_with_sb3(Path(sys.argv[1]))
