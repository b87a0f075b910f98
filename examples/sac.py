"""Soft actor-critic, with the server holding actor and learner to one update for each step.

python examples/sac.py
"""

import argparse
import contextlib
import copy
import math
import multiprocessing
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from replay_client import Actor, Learner, ReplayError, ReplayTimeoutError, Transitions
from replay_client.integrations.gymnasium import Record
from replay_client.integrations.torch import to_torch
from replay_server import Server, Table

BATCH_SIZE, GAMMA, TAU, LEARNING_RATE = 128, 0.98, 0.01, 2e-3
# No code below paces either side: whichever is ahead of `samples_per_insert` is made to wait.
TABLE = Table("sac", "uniform", 1_000_000, min_size=500, samples_per_insert=BATCH_SIZE)
PUBLISH_EVERY = 50  # updates
FETCH_EVERY = 50  # steps


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Soft actor-critic")
    parser.add_argument("--address", help="a server with the table 'sac'; by default, start one")
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--log-every", type=int, default=200, help="updates")
    parser.add_argument("--device", default="cpu", help="the learner's")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args(argv)


def make_env(name: str) -> gym.Env[Any, Any]:
    return gym.wrappers.RescaleAction(gym.make(name), np.float32(-1), np.float32(1))


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__()
        self.inputs = gym.spaces.flatdim(env.observation_space)
        self.actions = gym.spaces.flatdim(env.action_space)
        self.layers = mlp(self.inputs, 2 * self.actions)

    def forward(self, obs: Tensor, explore: bool = True) -> tuple[Tensor, Tensor]:
        """An action from a Gaussian squashed into [-1, 1], and its log-probability."""
        mean, log_std = self.layers(obs.float()).chunk(2, dim=-1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean) * explore
        action = torch.tanh(mean + log_std.exp() * noise)
        log_prob = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std
        return action, (log_prob - torch.log(1 - action**2 + 1e-6)).sum(-1)


class Critics(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.twins = nn.ModuleList([mlp(inputs, 1), mlp(inputs, 1)])

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        both = torch.cat([obs.float(), action], dim=1)
        return torch.cat([twin(both) for twin in self.twins], dim=1)  # [batch, 2]


class Agent:
    def __init__(self, env: gym.Env[Any, Any], device: str) -> None:
        self.policy = Policy(env).to(device)
        self.critics = Critics(self.policy.inputs + self.policy.actions).to(device)
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.zeros((), device=device, requires_grad=True)
        self.acting = [*self.policy.parameters(), self.log_alpha]
        self.policy_optimizer = torch.optim.Adam(self.acting, LEARNING_RATE, fused=True)
        self.critic_optimizer = torch.optim.Adam(
            self.critics.parameters(), LEARNING_RATE, fused=True
        )

    def update(self, data: dict[str, Tensor]) -> None:
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.policy(data["next_obs"])
            future = self.targets(data["next_obs"], action).amin(1) - alpha * log_prob
            # A time limit leaves `discount` at gamma, and `next_obs` is the true last observation.
            target = data["reward"] + data["discount"] * future
        self.critic_optimizer.zero_grad()
        (self.critics(data["obs"], data["action"]) - target[:, None]).square().mean().backward()
        self.critic_optimizer.step()

        action, log_prob = self.policy(data["obs"])
        policy_loss = alpha * log_prob - self.critics(data["obs"], action).amin(1)
        alpha_loss = self.log_alpha * (self.policy.actions - log_prob.detach())
        self.policy_optimizer.zero_grad()
        (policy_loss + alpha_loss).mean().backward(inputs=self.acting)
        self.policy_optimizer.step()

        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, TAU)


@torch.no_grad()
def act(args: argparse.Namespace, address: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    with Actor(address) as actor, Record(make_env(args.env), actor, TABLE.name) as env:
        policy = Policy(env)
        obs, _ = env.reset(seed=args.seed)
        for step in range(args.steps):
            if step % FETCH_EVERY == 0:
                policy.load_state_dict(to_torch(actor.weights()[1]))
            action, _ = policy(torch.from_numpy(obs))
            obs, _, terminated, truncated, _ = env.step(action.numpy())
            if terminated or truncated:
                obs, _ = env.reset()


@torch.no_grad()
def evaluate(policy: Policy, envs: gym.vector.VectorEnv, device: str) -> float:
    """The mean return of one episode in each environment, without noise."""
    obs: NDArray[Any] = envs.reset(seed=0)[0]
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        action, _ = policy(to_torch(obs, device), explore=False)
        obs, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def learn(args: argparse.Namespace, address: str, learner: Learner) -> None:
    envs = gym.vector.SyncVectorEnv([lambda: make_env(args.env)] * 10)
    agent = Agent(envs.envs[0], args.device)
    updates, steps_before = 0, learner.info(TABLE.name).inserted
    learner.publish(agent.policy.state_dict())

    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    actor = spawn.Process(target=act, args=(args, address), daemon=True)
    actor.start()
    started = time.monotonic()

    def log() -> None:
        steps = learner.info(TABLE.name).inserted - steps_before
        seconds = time.monotonic() - started
        score = evaluate(agent.policy, envs, args.device)
        print(
            f"steps={steps} updates={updates} return={score:.1f} "
            f"steps/s={steps / seconds:.0f} samples/s={updates * BATCH_SIZE / seconds:.0f}",
            flush=True,
        )

    batches = learner.batches(TABLE.name, BATCH_SIZE, view=Transitions(gamma=GAMMA), timeout=1)
    while actor.is_alive():  # its last steps wait for the ratio too, so draw until it has closed
        try:
            batch = next(batches).to_torch(args.device)
        except ReplayTimeoutError:  # the actor is starting, or has finished
            continue
        agent.update(batch.data)
        updates += 1
        if updates % PUBLISH_EVERY == 0:
            learner.publish(agent.policy.state_dict())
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
