"""Ape-X DQN: actors explore at different rates, and give each step its first priority.

python examples/apex_dqn.py
python examples/apex_dqn.py --atari Pong --steps 10000000 --log-every 10000
"""

import argparse
import collections
import contextlib
import copy
import importlib.util
import multiprocessing
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from replay_client import Actor, Anneal, Learner, ReplayError, ReplayTimeoutError, Transitions
from replay_client.integrations.torch import to_torch
from replay_server import Server, Table

DRAWS_PER_STEP = 4  # keeps actors from outrunning a learner with which they share their cores
TABLE = Table("apex", "prioritized", 1_000_000, min_size=1000, samples_per_insert=DRAWS_PER_STEP)
BATCH_SIZE, N_STEP, GAMMA = 128, 3, 0.99
ENVS_PER_ACTOR, ATARI_STACK = 8, 4
PUBLISH_EVERY = 25  # updates
FETCH_EVERY = 20  # an actor's calls


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Ape-X DQN")
    parser.add_argument("--address", help="a server with the table 'apex'; by default, start one")
    parser.add_argument("--atari", nargs="?", const="Pong", metavar="GAME", help="not CartPole")
    parser.add_argument("--steps", type=int, default=96_000, help="over all actors")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--log-every", type=int, default=200, help="updates")
    parser.add_argument("--device", default="cpu", help="the learner's")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args(argv)


def make_envs(args: argparse.Namespace, count: int) -> gym.vector.VectorEnv:
    if not args.atari:
        return gym.make_vec("CartPole-v1", count)

    def make_game() -> gym.Env[Any, Any]:
        game = gym.make(f"ale_py:ALE/{args.atari}-v5", frameskip=1)
        return gym.wrappers.FrameStackObservation(
            gym.wrappers.AtariPreprocessing(game), ATARI_STACK
        )

    return gym.vector.SyncVectorEnv([make_game] * count)


class QNetwork(nn.Module):
    def __init__(self, envs: Any, atari: str | None) -> None:
        super().__init__()
        if atari:
            scale, width = torch.tensor(1 / 255), 512
            layers = [
                *(nn.Conv2d(ATARI_STACK, 32, 8, stride=4), nn.ReLU()),
                *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
                *(nn.Conv2d(64, 64, 3), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(64 * 7 * 7, width), nn.ReLU()),
            ]
        else:
            scale, width = torch.tensor([1.0, 1.0, 10.0, 1.0]), 64  # the pole's angle is small
            layers = [nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.torso = nn.Sequential(*layers)
        self.value = nn.Linear(width, 1)
        self.advantage = nn.Linear(width, int(envs.single_action_space.n))
        if not atari:  # start from the value of never falling, and learn only where that is wrong
            nn.init.constant_(self.value.bias, 1 / (1 - GAMMA))

    def forward(self, obs: Tensor) -> Tensor:
        features = self.torso(obs * self.scale)
        advantage = self.advantage(features)
        q: Tensor = self.value(features) + advantage - advantage.mean(1, keepdim=True)
        return q


class Played(NamedTuple):
    """One call's step in each of an actor's environments."""

    q_taken: NDArray[Any]
    q_best: NDArray[Any]
    reward: NDArray[Any]
    terminated: NDArray[Any]
    truncated: NDArray[Any]


def oldest_error(recent: Sequence[Played], q_best: NDArray[Any]) -> NDArray[Any]:
    """The n-step error of `recent[0]`, given the value of the observation after `recent[-1]`."""
    target = q_best
    for step in reversed(recent):
        # The call after an ending sees that episode's last observation, so `q_best` is its value.
        future = np.where(step.truncated, q_best, target) * ~step.terminated
        target, q_best = step.reward + GAMMA * future, step.q_best
    error: NDArray[Any] = target - recent[0].q_taken
    return error


@torch.no_grad()
def act(args: argparse.Namespace, address: str, index: int) -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng([args.seed, index])
    envs = make_envs(args, ENVS_PER_ACTOR)
    network = QNetwork(envs, args.atari)
    epsilons = 0.4 ** np.linspace(1, 8, args.actors * ENVS_PER_ACTOR)[index :: args.actors]
    recent: collections.deque[Played] = collections.deque(maxlen=N_STEP)
    # Only a stack's newest frame is written. The learner's view stacks them again.
    stored = np.s_[:, -1] if args.atari else np.s_[:, :]

    with Actor(address) as actor:
        writer = actor.writer(
            TABLE.name, num_envs=ENVS_PER_ACTOR, autoreset="next_step", priority_lag=N_STEP
        )
        obs: NDArray[Any] = envs.reset(seed=int(rng.integers(2**31)))[0]
        writer.reset(obs[stored])
        for call in range(args.steps // (args.actors * ENVS_PER_ACTOR)):
            if call % FETCH_EVERY == 0:
                network.load_state_dict(to_torch(actor.weights()[1]))
            q = network(torch.from_numpy(obs)).numpy()
            explores = rng.random(len(q)) < epsilons
            action = np.where(explores, rng.integers(q.shape[1], size=len(q)), q.argmax(1))
            priority = oldest_error(recent, q.max(1)) if len(recent) == N_STEP else None

            obs, reward, terminated, truncated, _ = envs.step(action)
            reward = np.sign(reward) if args.atari else reward
            writer.step(action, obs[stored], reward, terminated, truncated, priority=priority)
            q_taken = q[np.arange(len(q)), action]
            recent.append(Played(q_taken, q.max(1), reward, terminated, truncated))


def td_errors(network: QNetwork, target: QNetwork, data: dict[str, Tensor]) -> Tensor:
    """Double Q-learning. The view has summed the rewards, and `discount` knows of endings."""
    with torch.no_grad():
        best = network(data["next_obs"]).argmax(1, keepdim=True)
        future = target(data["next_obs"]).gather(1, best)[:, 0]
    q: Tensor = network(data["obs"]).gather(1, data["action"][:, None])[:, 0]
    errors: Tensor = data["reward"] + data["discount"] * future - q
    return errors


@torch.no_grad()
def evaluate(network: QNetwork, envs: gym.vector.VectorEnv, device: str) -> float:
    """The mean return of one greedy episode in each environment."""
    obs: NDArray[Any] = envs.reset(seed=0)[0]
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        action = network(to_torch(obs, device)).argmax(1).cpu().numpy()
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def learn(args: argparse.Namespace, address: str, learner: Learner) -> None:
    envs = make_envs(args, 1 if args.atari else 10)
    network = QNetwork(envs, args.atari).to(args.device)
    target = copy.deepcopy(network)
    learning_rate, target_every = (1e-4, 2500) if args.atari else (1e-3, 10)
    optimizer = torch.optim.Adam(network.parameters(), learning_rate, fused=True)
    planned = args.steps * DRAWS_PER_STEP // BATCH_SIZE + 1  # updates
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.02, planned)
    updates, steps_before = 0, learner.info(TABLE.name).inserted
    learner.publish(network.state_dict())

    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    actors = [
        spawn.Process(target=act, args=(args, address, index), daemon=True)
        for index in range(args.actors)
    ]
    for actor in actors:
        actor.start()
    started = time.monotonic()

    def log() -> None:
        steps = learner.info(TABLE.name).inserted - steps_before
        seconds = time.monotonic() - started
        print(
            f"steps={steps} updates={updates} return={evaluate(network, envs, args.device):.1f} "
            f"steps/s={steps / seconds:.0f} samples/s={updates * BATCH_SIZE / seconds:.0f}",
            flush=True,
        )

    view = Transitions(N_STEP, GAMMA, frame_stack=ATARI_STACK if args.atari else 1)
    beta = Anneal(0.4, 1.0, steps=planned)
    batches = learner.batches(TABLE.name, BATCH_SIZE, view=view, beta=beta, timeout=1)
    while any(actor.is_alive() for actor in actors):
        try:
            batch = next(batches).to_torch(args.device)
        except ReplayTimeoutError:  # the actors are starting, or have finished
            continue
        errors = td_errors(network, target, batch.data)
        losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        optimizer.zero_grad()
        (batch.weights * losses).mean().backward()
        optimizer.step()
        schedule.step()
        learner.update_priorities(TABLE.name, batch.keys, errors)

        updates += 1
        if updates % target_every == 0:
            target.load_state_dict(network.state_dict())
        if updates % PUBLISH_EVERY == 0:
            learner.publish(network.state_dict())
        if updates % args.log_every == 0:
            log()
    if any(actor.exitcode for actor in actors):
        raise SystemExit("an actor failed")
    log()


def main(args: argparse.Namespace) -> None:
    if args.atari and not all(map(importlib.util.find_spec, ["ale_py", "cv2"])):
        raise SystemExit("--atari needs ale-py and OpenCV: pip install 'replay-server[examples]'")
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    try:
        with contextlib.ExitStack() as stack:
            address = args.address or stack.enter_context(Server([TABLE], shards=2)).address
            learn(args, address, stack.enter_context(Learner(address)))
    except ReplayError as error:
        hint = "\n--address needs a server from: replay-server serve --config examples/tables.toml"
        raise SystemExit(f"Error: {error}{hint if args.address else ''}") from None


if __name__ == "__main__":
    main(parse_args())
