"""IMPALA: actors put unrolls in a queue, and V-trace corrects for how old their weights were.

python examples/impala.py
"""

import argparse
import contextlib
import multiprocessing
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from replay_client import Actor, Learner, ReplayError, ReplayTimeoutError
from replay_client.integrations.torch import to_torch
from replay_server import Server, Table

ENVS_PER_ACTOR, UNROLL = 16, 20  # an update takes one group: an unroll from each environment
STEPS_PER_UPDATE = ENVS_PER_ACTOR * UNROLL
GAMMA, LEARNING_RATE, ENTROPY_BONUS = 0.99, 1e-3, 0.1
# A full queue makes the actors wait, so a small one keeps their unrolls fresh.
TABLE = Table("impala", "queue", 2 * ENVS_PER_ACTOR)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="IMPALA")
    parser.add_argument("--address", help="a server with the table 'impala'; by default, start one")
    parser.add_argument("--steps", type=int, default=192_000, help="over all actors")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--log-every", type=int, default=50, help="updates")
    parser.add_argument("--device", default="cpu", help="the learner's")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args(argv)


def make_envs(count: int) -> gym.vector.VectorEnv:
    return gym.make_vec("CartPole-v1", count)


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        scale = torch.tensor([1.0, 1.0, 10.0, 1.0])  # the pole's angle is small
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.policy, self.critic = mlp(2), mlp(1)

    def logprobs(self, obs: Tensor) -> Tensor:
        logits: Tensor = self.policy(obs * self.scale)
        return logits.log_softmax(-1)

    def values(self, obs: Tensor) -> Tensor:
        values: Tensor = self.critic(obs * self.scale)[..., 0]
        return 10 * values  # returns reach 100, which small outputs would take long to learn


@torch.no_grad()
def act(args: argparse.Namespace, address: str, index: int, groups: int) -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng([args.seed, index])
    envs, network = make_envs(ENVS_PER_ACTOR), Network()
    obs: NDArray[Any] = envs.reset(seed=int(rng.integers(2**31)))[0]
    ended = np.zeros(ENVS_PER_ACTOR, bool)

    with Actor(address) as actor:
        for _ in range(groups):
            published = actor.weights()[1]
            network.load_state_dict(to_torch(published["network"]))
            steps = []
            for _ in range(UNROLL):
                logprobs = network.logprobs(torch.from_numpy(obs)).numpy()
                action = (logprobs + rng.gumbel(size=logprobs.shape)).argmax(1)
                logprob = logprobs[np.arange(len(action)), action]
                # The call after an ending ignores its action, and resets.
                step = {"obs": obs, "action": action, "logprob": logprob, "resets": ended}
                obs, reward, terminated, truncated, _ = envs.step(action)
                steps.append(step | {"reward": reward, "terminated": terminated})
                ended = terminated | truncated
            unrolls = {name: np.stack([step[name] for step in steps], 1) for name in steps[0]}
            unrolls["obs"] = np.concatenate([unrolls["obs"], obs[:, None]], 1)
            actor.insert_group(TABLE.name, unrolls, version=published["updates"])
            actor.flush()  # waits for room, or unrolls would grow old in the actor


@torch.no_grad()
def vtrace(
    values: Tensor, rewards: Tensor, discounts: Tensor, ratios: Tensor
) -> tuple[Tensor, Tensor]:
    """The critic's targets and the policy's advantages. All is [unroll, time], and `values` has
    one more time. `ratios` are the actions' chances now over those when they were taken."""
    ratios = ratios.clamp(max=1)
    targets = values.clone()
    advantages = torch.empty_like(rewards)
    for t in reversed(range(rewards.shape[1])):
        backup = rewards[:, t] + discounts[:, t] * targets[:, t + 1]
        advantages[:, t] = ratios[:, t] * (backup - values[:, t])
        targets[:, t] += advantages[:, t]  # true because both of the paper's clips are 1
    return targets[:, :-1], advantages


def impala_loss(network: Network, data: dict[str, Tensor]) -> Tensor:
    logprobs, values = network.logprobs(data["obs"][:, :-1]), network.values(data["obs"])
    taken = logprobs.gather(2, data["action"][..., None])[..., 0]
    # A ratio of 0 cuts the trace at a reset, so a truncated episode ends on its last value.
    ratios = (taken - data["logprob"]).exp() * ~data["resets"]
    targets, advantages = vtrace(values, data["reward"], GAMMA * ~data["terminated"], ratios)
    entropy = -(logprobs.exp() * logprobs).sum(2)
    errors = targets - values[:, :-1]
    return (0.5 * errors**2 - advantages * taken - ENTROPY_BONUS * entropy).mean()


@torch.no_grad()
def evaluate(network: Network, envs: gym.vector.VectorEnv, device: str) -> float:
    """The mean return of one greedy episode in each environment."""
    obs: NDArray[Any] = envs.reset(seed=0)[0]
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        action = network.logprobs(to_torch(obs, device)).argmax(1).cpu().numpy()
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def learn(args: argparse.Namespace, address: str, learner: Learner) -> None:
    envs, network = make_envs(10), Network().to(args.device)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    groups_each = args.steps // (args.actors * STEPS_PER_UPDATE)
    planned = groups_each * args.actors  # updates, since each group is taken once
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, planned)
    updates, total_lag, unrolls_before = 0, 0, learner.info(TABLE.name).inserted
    learner.publish({"network": network.state_dict(), "updates": updates})

    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    actors = [
        spawn.Process(target=act, args=(args, address, index, groups_each), daemon=True)
        for index in range(args.actors)
    ]
    for actor in actors:
        actor.start()
    started = time.monotonic()

    def log() -> None:
        steps = (learner.info(TABLE.name).inserted - unrolls_before) * UNROLL
        seconds = time.monotonic() - started
        print(
            f"steps={steps} updates={updates} return={evaluate(network, envs, args.device):.1f} "
            f"lag={total_lag / max(updates, 1):.1f} "
            f"steps/s={steps / seconds:.0f} samples/s={updates * STEPS_PER_UPDATE / seconds:.0f}",
            flush=True,
        )

    while updates < planned:
        try:
            lease = learner.take(TABLE.name, timeout=1)
        except ReplayTimeoutError:
            if any(actor.exitcode for actor in actors):
                raise SystemExit("an actor failed") from None
            continue
        with lease:
            optimizer.zero_grad()
            impala_loss(network, lease.to_torch(args.device)).backward()  # type: ignore[no-untyped-call]
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            total_lag += updates - int(lease.versions[0])
            updates += 1
            learner.publish({"network": network.state_dict(), "updates": updates})
        if updates % args.log_every == 0 or updates == planned:
            log()
    for actor in actors:
        actor.join()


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
