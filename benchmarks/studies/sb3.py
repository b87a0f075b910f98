"""Stable-Baselines3 with the drop-in buffer and with its own: what SAC learns, and what it costs.

python -m benchmarks.studies.sb3
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
import torch
from matplotlib.figure import Figure
from stable_baselines3 import SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks.chart import COLOURS
from benchmarks.compare import machine
from benchmarks.markdown import figure, table
from benchmarks.tapes import Array
from benchmarks.targets import Target, exit_if_missed, targets_table
from replay_server.integrations import sb3

OURS, THEIRS = "replay-server", "Stable-Baselines3's own"
BUFFERS: dict[str, type[buffers.ReplayBuffer]] = {
    OURS: sb3.ReplayBuffer,
    THEIRS: buffers.ReplayBuffer,
}
EPISODE_STEPS = 200  # Pendulum's time limit
EVALUATION_EPISODES = 20
VECTOR_LOOP = "17 floats: one add, then a sample of 256"
# Each has an observation space, the adds for each sample, and the batch size.
LOOPS: dict[str, tuple[gymnasium.spaces.Box, int, int]] = {
    VECTOR_LOOP: (gymnasium.spaces.Box(-1, 1, (17,)), 1, 256),
    "4 x 84 x 84 bytes: four adds, then a sample of 32": (
        gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8),
        4,
        32,
    ),
}


def learning(seeds: int, steps: int, chart: Path) -> tuple[str, Target]:
    curves: dict[str, list[list[float]]] = {name: [] for name in BUFFERS}
    rates: dict[str, list[float]] = {name: [] for name in BUFFERS}
    rows = []
    for seed in range(seeds):
        for name, kind in BUFFERS.items():
            returns, final, rate = train(kind, seed, steps)
            curves[name].append(returns)
            rates[name].append(rate)
            rows.append([name, str(seed), figure(final), figure(rate)])
            print(f"{name}, seed {seed}: {figure(final)}", file=sys.stderr)
    draw_curves(curves, chart)
    header = ["Buffer", "Seed", f"Mean return of {EVALUATION_EPISODES} greedy episodes", "Steps/s"]
    kept = statistics.median(rates[OURS]) / statistics.median(rates[THEIRS])
    what = f"SAC's steps a second, ours over {THEIRS}"
    return table(header, sorted(rows)), Target(what, figure(kept), "at least 0.93", kept >= 0.93)


def train(
    kind: type[buffers.ReplayBuffer], seed: int, steps: int
) -> tuple[list[float], float, float]:
    """Each training episode's return, the greedy policy's mean return, and steps a second."""
    env: Monitor[Any, Any] = Monitor(gymnasium.make("Pendulum-v1"))
    model = SAC(
        "MlpPolicy",
        env,
        learning_rate=1e-3,
        batch_size=128,
        policy_kwargs={"net_arch": [64, 64]},
        replay_buffer_class=kind,
        seed=seed,
        device="cpu",
    )
    start = time.perf_counter()
    model.learn(steps)
    rate = steps / (time.perf_counter() - start)
    same_starts = make_vec_env("Pendulum-v1", seed=1000)
    final, _ = evaluate_policy(model, same_starts, EVALUATION_EPISODES)
    return env.get_episode_rewards(), float(np.mean(final)), rate


def draw_curves(curves: dict[str, list[list[float]]], path: Path) -> None:
    picture = Figure(figsize=(6.4, 3), layout="constrained")
    axes = picture.add_subplot(xlabel="Steps", ylabel="Return of a training episode")
    for (name, runs), colour in zip(curves.items(), COLOURS.values(), strict=False):
        returns = np.array(runs)  # [seed, episode]
        steps = EPISODE_STEPS * np.arange(1, returns.shape[1] + 1)
        axes.plot(steps, returns.mean(axis=0), color=colour, label=name)
        low, high = returns.min(axis=0), returns.max(axis=0)
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.legend(title=f"SAC on Pendulum-v1: mean and range of {len(runs)} seeds", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, metadata={"Date": None})


def cost(loops: int) -> tuple[str, Target]:
    rows, loop_seconds = [], {}
    for title, (space, adds, batch_size) in LOOPS.items():
        for name, kind in BUFFERS.items():
            buffer = kind(10_000, space, gymnasium.spaces.Discrete(4), "cpu")
            with buffer if isinstance(buffer, sb3.ReplayBuffer) else contextlib.nullcontext():
                timed = _timed_loops(buffer, _observations(space), adds, batch_size)
                next(timed)  # which starts the server
                before = _cpu_seconds()
                times = list(itertools.islice(timed, loops))
                cpu = (_cpu_seconds() - before) / loops
            loop_seconds[title, name] = statistics.mean(map(sum, times))  # with the slow calls
            seconds = [*map(statistics.mean, zip(*times, strict=True)), cpu]
            rows.append([title, name, *(f"{figure(each * 1e6)} µs" for each in seconds)])
    header = ["Loop", "Buffer", "One add", "One sample", "CPU time of a loop"]
    ratio = loop_seconds[VECTOR_LOOP, OURS] / loop_seconds[VECTOR_LOOP, THEIRS]
    what = f"Time of an add and a sample of 256, ours over {THEIRS}"
    return table(header, rows), Target(what, figure(ratio), "at most 3", ratio <= 3)


def _cpu_seconds() -> float:
    """Of this process and its server."""
    servers = [child.cpu_times() for child in psutil.Process().children()]
    return time.process_time() + sum(each.user + each.system for each in servers)


def _observations(space: gymnasium.spaces.Box) -> Array:
    """[200, 1, *shape]. Pictures are a plain ground with one value in a hundred set."""
    rng = np.random.default_rng(0)
    values = rng.random((200, 1, *space.shape), np.float32)
    return (values < 0.01).astype(np.uint8) if space.dtype == np.uint8 else values


def _timed_loops(
    buffer: buffers.ReplayBuffer, observations: Array, adds: int, batch_size: int
) -> Iterator[tuple[float, float]]:
    action, reward, done, step = np.zeros(1, np.int64), np.ones(1), np.zeros(1, bool), 0
    while True:
        start = time.perf_counter()
        for _ in range(adds):
            step = (step + 1) % (len(observations) - 1)
            buffer.add(observations[step], observations[step + 1], action, reward, done, [{}])
        added = time.perf_counter()
        buffer.sample(batch_size)
        yield (added - start) / adds, time.perf_counter() - added


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.sb3", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, default=3, help="0 measures only the cost (default: %(default)s)")
    add("--steps", type=int, default=8_000, help="of each SAC run (default: %(default)s)")
    add("--loops", type=int, default=2_000, help="of adds and a sample (default: %(default)s)")
    add("--chart", type=Path, default=Path("build/benchmarks/sb3.svg"), help="default: %(default)s")
    options = parser.parse_args()
    if options.seeds < 0 or options.steps < EPISODE_STEPS or options.loops < 1:
        parser.error(f"--seeds must be at least 0, --steps {EPISODE_STEPS} and --loops 1")
    torch.set_num_threads(1)
    text, target = cost(options.loops)
    print(f"{machine()}.\n\n{text}", flush=True)
    targets = [target]
    if options.seeds:
        options.chart.parent.mkdir(parents=True, exist_ok=True)
        text, target = learning(options.seeds, options.steps, options.chart)
        print(text)
        targets.append(target)
    print(targets_table(targets))
    exit_if_missed(targets)


if __name__ == "__main__":
    main()
