"""A recurrent Q-learner after R2D2: prioritized sequences, stored states and burn-in.

python examples/r2d2.py
"""

import argparse
import contextlib
import copy
import multiprocessing
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from replay_client import Actor, Learner, ReplayError, ReplayTimeoutError, Sequences
from replay_client.integrations.gymnasium import Record
from replay_client.integrations.torch import to_torch
from replay_server import Server, Table

TABLE = Table("r2d2", "prioritized", 100_000, min_size=1000, alpha=0.9, samples_per_insert=16)
BURN_IN = 8
# `extras="first"` brings one recurrent state for each window: the actor's, at its first real step.
VIEW = Sequences(16, past=BURN_IN, period=BURN_IN, pad=True, extras="first")
BATCH_SIZE, GAMMA, EPSILON, ENVS, STATE_SIZE = 32, 0.8, 0.2, 16, 64
TARGET_EVERY, PUBLISH_EVERY = 100, 20  # updates
FETCH_EVERY = 20  # the actor's calls
SYMBOLS, DELAY, EPISODE_STEPS = 4, 4, 64


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Recurrent Q-learning")
    parser.add_argument("--address", help="a server with the table 'r2d2'; by default, start one")
    parser.add_argument("--steps", type=int, default=32_000)
    parser.add_argument("--log-every", type=int, default=50, help="updates")
    parser.add_argument("--device", default="cpu", help="the learner's")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args(argv)


class Recall(gym.Env[Any, Any]):
    """Shows a random symbol at each step, and pays 1 for naming the one from DELAY steps ago.

    A perfect memory earns 60. The present symbol says nothing about the answer, so every policy
    without memory earns 15 on average.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Discrete(SYMBOLS)
        self.action_space = gym.spaces.Discrete(SYMBOLS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.symbols, self.now = self.np_random.integers(SYMBOLS, size=EPISODE_STEPS + 1), 0
        return self.symbols[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        right = self.now >= DELAY and action == self.symbols[self.now - DELAY]
        self.now += 1
        return self.symbols[self.now], float(right), False, self.now == EPISODE_STEPS, {}


def make_envs() -> gym.vector.VectorEnv:
    same_step = gym.vector.AutoresetMode.SAME_STEP
    return gym.vector.SyncVectorEnv([Recall] * ENVS, autoreset_mode=same_step)


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, 16)
        self.memory = nn.GRU(16, STATE_SIZE, batch_first=True)
        self.head = nn.Linear(STATE_SIZE, SYMBOLS)

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From `obs` [batch, time], Q-values [batch, time, action] and the state after them."""
        features, after = self.memory(self.embed(obs), state[None])
        return self.head(features), after[0]


@torch.no_grad()
def act(args: argparse.Namespace, address: str) -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(args.seed)
    network, state = QNetwork(), torch.zeros(ENVS, STATE_SIZE)
    with Actor(address) as actor:
        envs = Record(make_envs(), actor, TABLE.name)
        obs, _ = envs.reset(seed=int(rng.integers(2**31)))
        for call in range(args.steps // ENVS):
            if call % FETCH_EVERY == 0:
                network.load_state_dict(to_torch(actor.weights()[1]))
            q, after = network(torch.from_numpy(obs)[:, None], state)
            explores = rng.random(ENVS) < EPSILON
            action = np.where(explores, rng.integers(SYMBOLS, size=ENVS), q[:, 0].argmax(1))
            obs, _, terminated, truncated, _ = envs.step(action, extras={"state": state})
            state = after * torch.from_numpy(~(terminated | truncated))[:, None]


def unroll(network: QNetwork, data: dict[str, Any]) -> Tensor:
    """Q-values from the drawn step on. Burn-in refreshes the state that older weights stored."""
    stored = data["extras"]["state"]
    with torch.no_grad():
        _, burnt_in = network(data["obs"][:, :BURN_IN], stored)
    # As the period is BURN_IN, a window's past is all real or, at an episode's start, all padding.
    state = torch.where(data["mask"][:, :1], burnt_in, stored)
    q: Tensor = network(data["obs"][:, BURN_IN:], state)[0]
    return q


def td_errors(network: QNetwork, target: QNetwork, data: dict[str, Any]) -> Tensor:
    """Double Q-learning, [batch, time], with zeros past an episode's end."""
    action, reward, terminated, mask = (
        data[name][:, BURN_IN:] for name in ("action", "reward", "terminated", "mask")
    )
    q = unroll(network, data)
    with torch.no_grad():
        future = unroll(target, data).gather(2, q.argmax(2, keepdim=True))[:, 1:, 0]
    taken = q[:, :-1].gather(2, action[..., None])[..., 0]
    errors: Tensor = (reward + GAMMA * future * ~terminated - taken) * mask
    return errors


@torch.no_grad()
def evaluate(network: QNetwork, device: str) -> float:
    """The mean return of one greedy episode in each environment."""
    envs, state, total = make_envs(), torch.zeros(ENVS, STATE_SIZE, device=device), 0.0
    obs: NDArray[Any] = envs.reset(seed=0)[0]
    for _ in range(EPISODE_STEPS):
        q, state = network(to_torch(obs, device)[:, None], state)
        obs, reward, *_ = envs.step(q[:, 0].argmax(1).cpu().numpy())
        total += float(np.mean(reward))
    return total


def learn(args: argparse.Namespace, address: str, learner: Learner) -> None:
    network = QNetwork().to(args.device)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    updates, steps_before = 0, learner.info(TABLE.name).inserted
    learner.publish(network.state_dict())

    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    actor = spawn.Process(target=act, args=(args, address), daemon=True)
    actor.start()
    started = time.monotonic()

    def log() -> None:
        steps = learner.info(TABLE.name).inserted - steps_before
        seconds, samples = time.monotonic() - started, updates * BATCH_SIZE * VIEW.length
        print(
            f"steps={steps} updates={updates} return={evaluate(network, args.device):.1f} "
            f"steps/s={steps / seconds:.0f} samples/s={samples / seconds:.0f}",
            flush=True,
        )

    batches = learner.batches(TABLE.name, BATCH_SIZE, view=VIEW, beta=0.6, timeout=1)
    while actor.is_alive():
        try:
            batch = next(batches).to_torch(args.device)
        except ReplayTimeoutError:  # the actor is starting, or has finished
            continue
        errors = td_errors(network, target, batch.data).abs()
        optimizer.zero_grad()
        (batch.weights[:, None] * errors.square()).mean().backward()
        optimizer.step()
        means = errors.sum(1) / batch.data["mask"][:, BURN_IN:].sum(1)
        learner.update_priorities(TABLE.name, batch.keys, 0.9 * errors.amax(1) + 0.1 * means)

        updates += 1
        if updates % TARGET_EVERY == 0:
            target.load_state_dict(network.state_dict())
        if updates % PUBLISH_EVERY == 0:
            learner.publish(network.state_dict())
        if updates % args.log_every == 0:
            log()
    if actor.exitcode:
        raise SystemExit("the actor failed")
    log()


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    try:
        with contextlib.ExitStack() as stack:
            address = args.address or stack.enter_context(Server([TABLE])).address
            learn(args, address, stack.enter_context(Learner(address)))
    except ReplayError as error:
        hint = "\n--address needs a server from: replay-server serve --config examples/tables.toml"
        raise SystemExit(f"Error: {error}{hint if args.address else ''}") from None


if __name__ == "__main__":
    main(parse_args())
