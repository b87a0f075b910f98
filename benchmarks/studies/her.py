"""Hindsight beside Stable-Baselines3's HerReplayBuffer: the speed of draws, and what DQN learns.

python -m benchmarks.studies.her speed
python -m benchmarks.studies.her learning
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.checks import WrongResultError, check_equal
from benchmarks.compare import machine
from benchmarks.markdown import figure, table
from benchmarks.studies import Part
from benchmarks.studies.racing import BATCH, FULL, Scale, Turn, ratio, serving, spans_table
from benchmarks.tapes import Array, Columns
from benchmarks.targets import Target, exit_if_missed, targets_table
from benchmarks.workloads import TABLE_STEPS
from replay_client import Hindsight, Transitions
from replay_server import Table
from replay_server.integrations import sb3

EPISODE, ENVS, PREFETCH = 50, 20, 16
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}  # as a Fetch robot's
RELABELLED = int(0.8 * BATCH)
THEIRS = "Stable-Baselines3's HerReplayBuffer"
LEARNERS: dict[str, Any] = {
    "No hindsight": None,
    "This HerReplayBuffer": sb3.HerReplayBuffer,
    THEIRS: HerReplayBuffer,
}
EVALUATION_EPISODES = 200


def reward(achieved: Array, desired: Array, infos: Any) -> Any:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


class Robot(gymnasium.Env[Any, Any]):
    """Only lends the buffers its spaces and its reward."""

    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(0, np.inf, (size,)) for name, size in SIZES.items()}
    )
    action_space = gymnasium.spaces.Box(0, np.inf, (4,))
    compute_reward = staticmethod(reward)


def speed(steps: int, scale: Scale = FULL) -> Iterator[Part]:
    """All draw from the same steps. The drop-in buffer has a server of its own."""
    # The original loses an episode that fills its whole ring, so each environment plays two.
    obs = _episodes(max(steps // (EPISODE * ENVS), 2) * ENVS)
    capacity = len(obs["observation"]) * EPISODE
    env = DummyVecEnv([Robot])
    arguments = capacity, env.observation_space, env.action_space, env, "cpu", ENVS
    theirs = HerReplayBuffer(*arguments)  # type: ignore[arg-type]
    with sb3.HerReplayBuffer(*arguments) as drop_in:
        _add_to([theirs, drop_in], obs)
        with serving([Table("goals", capacity=capacity)], scale) as bench:
            last = np.arange(EPISODE) == EPISODE - 1
            for number in range(len(obs["observation"])):
                seen = {name: column[number] for name, column in obs.items()}
                episode = {"obs": seen, **_outcome(obs, number, np.arange(EPISODE))}
                flags = {"terminated": np.zeros_like(last), "truncated": last}
                bench.actor.insert_episode("goals", episode | flags)
            bench.actor.flush()
            view = Transitions(hindsight=Hindsight(reward))

            def blocking() -> Any:
                return bench.learner.sample("goals", BATCH, view=view).data

            def calling(draw: Callable[[], Any]) -> Turn:
                check(draw(), obs)  # which also builds a table's index before it is timed
                return bench.repeating(lambda: len(draw()["reward"]))

            turns = {
                "learner.batches": bench.drawing("goals", view=view, prefetch=PREFETCH),
                "learner.sample": calling(blocking),
                "The drop-in buffer": calling(lambda: _as_data(drop_in.sample(BATCH))),
                THEIRS: calling(lambda: _as_data(theirs.sample(BATCH))),
            }
            spans = bench.race(turns)
            batches: Any = bench.learner.batches("goals", BATCH, view=view, prefetch=PREFETCH)
            with contextlib.closing(batches):
                for _ in range(2 * PREFETCH):
                    check(next(batches).data, obs)
    yield spans_table(f"Hindsight draws of {BATCH}, from {capacity:,} steps", spans)
    yield [
        ratio(f"{name} with hindsight, over {THEIRS}", {n: spans[n] for n in (name, THEIRS)}, 1)
        for name in ("learner.batches", "learner.sample")
    ]


def _episodes(count: int) -> Columns:
    """[episode, step] of noise. An achieved goal starts with its episode and step."""
    random = np.random.default_rng(0)
    obs = {name: random.random((count, EPISODE + 1, n), np.float32) for name, n in SIZES.items()}
    obs["achieved_goal"][..., :2] = np.moveaxis(np.indices((count, EPISODE + 1)), 0, -1)
    obs["desired_goal"][:] = -1 - obs["desired_goal"][:, :1]  # which is never achieved
    return obs


def _at(obs: Columns, episode: Any, step: Any) -> Columns:
    return {name: column[episode, step] for name, column in obs.items()}


def _outcome(obs: Columns, episode: Any, step: Any) -> Columns:
    action = obs["observation"][episode, step, :4]
    return {"action": action, "reward": np.full(len(action), -1, np.float32)}


def _add_to(buffers: list[Any], obs: Columns) -> None:
    for episodes in np.arange(len(obs["observation"])).reshape(-1, ENVS):
        for step in range(EPISODE):
            done = np.full(ENVS, step == EPISODE - 1)
            infos = [{"TimeLimit.truncated": done[0]}] * ENVS
            both = _at(obs, episodes, step), _at(obs, episodes, step + 1)
            for buffer in buffers:
                buffer.add(*both, *_outcome(obs, episodes, step).values(), done, infos)


def _as_data(samples: Any) -> dict[str, Any]:
    return {
        "obs": samples.observations,
        "next_obs": samples.next_observations,
        "action": samples.actions,
        "reward": samples.rewards,
    }


def check(data: dict[str, Any], obs: Columns) -> None:
    """Each row must be a step that was written, with its own goal or one from its future."""
    before, after = ({k: np.asarray(v) for k, v in data[n].items()} for n in ("obs", "next_obs"))
    episode, step = before["achieved_goal"][:, :2].astype(int).T
    relabelled = before["desired_goal"][:, 0] >= 0
    reached = before["desired_goal"][relabelled, 1].astype(int)
    if relabelled.sum() != RELABELLED or (reached <= step[relabelled]).any():
        raise WrongResultError(f"a batch does not have {RELABELLED} goals from its rows' futures")
    goals = obs["desired_goal"][episode, step]
    goals[relabelled] = obs["achieved_goal"][episode[relabelled], reached]
    check_equal(before, _at(obs, episode, step) | {"desired_goal": goals})
    check_equal(after, _at(obs, episode, step + 1) | {"desired_goal": goals})
    check_equal(
        {"action": np.asarray(data["action"]), "reward": np.asarray(data["reward"]).reshape(-1)},
        _outcome(obs, episode, step) | {"reward": reward(after["achieved_goal"], goals, {})},
    )


def learning(bits: int, steps: int, seeds: int) -> Iterator[Part]:
    solved: dict[str, list[float]] = {name: [] for name in LEARNERS}
    for seed in range(seeds):
        for name, kind in LEARNERS.items():
            solved[name].append(train(kind, bits, steps, seed))
            print(f"{name}, seed {seed}: {solved[name][-1]:.1%}", file=sys.stderr)
    header = [f"{bits} bits, {steps:,} steps", *(f"Seed {seed}" for seed in range(seeds))]
    yield table(header, [[name, *(f"{each:.1%}" for each in solved[name])] for name in solved])
    plain, ours, _ = (float(np.mean(each)) for each in solved.values())
    what = "Share of episodes that DQN solves"
    yield [
        Target(f"{what} with this HerReplayBuffer", figure(ours), "at least 0.9", ours >= 0.9),
        Target(f"{what} with no hindsight", figure(plain), "at most 0.1", plain <= 0.1),
    ]


def train(kind: Any, bits: int, steps: int, seed: int) -> float:
    """The share of episodes, from fixed starts, in which the greedy policy sets every bit."""
    model = DQN(
        "MultiInputPolicy",
        DummyVecEnv([lambda: BitFlippingEnv(bits)] * 8),
        learning_rate=2e-3,
        buffer_size=steps,
        learning_starts=16 * bits,
        batch_size=128,
        gamma=0.9,
        train_freq=1,
        target_update_interval=400,
        exploration_fraction=0.3,
        exploration_final_eps=0.1,
        policy_kwargs={"net_arch": [128]},
        replay_buffer_class=kind,
        seed=seed,
        device="cpu",
    )
    buffer = model.replay_buffer
    with buffer if isinstance(buffer, sb3.ReplayBuffer) else contextlib.nullcontext():
        model.learn(steps)
    env, solved = BitFlippingEnv(bits), 0
    for episode in range(EVALUATION_EPISODES):
        obs: Any = env.reset(seed=1_000_000 + episode)[0]
        terminated = truncated = False
        while not (terminated or truncated):
            action, _ = model.predict(obs, deterministic=True)
            obs, _, terminated, truncated, _ = env.step(action)
        solved += terminated
    return solved / EVALUATION_EPISODES


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.her", description=__doc__)
    studies = parser.add_subparsers(required=True)
    for study, defaults in (
        (speed, {"steps": TABLE_STEPS}),
        (learning, {"bits": 15, "steps": 16_000, "seeds": 3}),
    ):
        (each := studies.add_parser(study.__name__)).set_defaults(study=study)
        for name, default in defaults.items():
            each.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = vars(parser.parse_args())
    run = options.pop("study")
    if min(options.values()) < 1:
        parser.error("every number must be at least 1")
    torch.set_num_threads(1)
    print(f"{machine()}.\n", flush=True)
    targets: list[Target] = []
    for part in run(**options):
        if isinstance(part, list):
            targets += part
            part = targets_table(part)
        print(part, flush=True)
    exit_if_missed(targets)


if __name__ == "__main__":
    main()
