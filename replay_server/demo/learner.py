"""An Ape-X learner: trains until CartPole is solved, and then tests what it has learnt."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator

import gymnasium
import numpy as np

from replay_client import Anneal, Learner, ReplayTimeoutError
from replay_server.demo import ENVIRONMENT, EPISODES, EXPERIENCE, STATES, VIEW
from replay_server.demo.agent import Agent, greedy_return
from replay_server.demo.display import Progress, showing_progress
from replay_server.demo.network import action_values
from replay_server.demo.program import TIME_LIMIT, Seconds, Seed, Steps, run_program

BATCH_SIZE = 128
STEPS_PER_PUBLISH = 25
STEPS_PER_CHECK = 200
# Far stricter than CartPole's own 475, so that one lucky check doesn't end the run.
CHECK_EPISODES, SOLVED = 100, 498
TEST_EPISODES = 20


def train(learner: Learner, agent: Agent, deadline: float, steps: float) -> Iterator[None]:
    """Learn until a limit is reached. Yields whenever a check is due, and at the end."""
    learner.publish({"parameters": agent.parameters, "finished": False})
    beta = Anneal(0.4, 1.0, 20_000)
    batches = learner.batches(EXPERIENCE, BATCH_SIZE, view=VIEW, beta=beta, prefetch=8, timeout=1)
    while agent.steps < steps and time.monotonic() < deadline:
        try:
            batch = next(batches)
        except ReplayTimeoutError:  # The deadline holds even with no actors.
            continue
        learner.update_priorities(EXPERIENCE, batch.keys, agent.learn(batch))
        if agent.steps % STEPS_PER_PUBLISH == 0:
            learner.publish({"parameters": agent.parameters, "finished": False})
        if agent.steps % STEPS_PER_CHECK == 0:
            yield
    if agent.steps % STEPS_PER_CHECK:
        yield


def measure(learner: Learner, agent: Agent, seconds: float, greedy: float) -> Progress:
    tables = {name: learner.info(name) for name in (EXPERIENCE, EPISODES, STATES)}
    actors_return = value = math.nan
    if tables[EPISODES].size:
        actors_return = learner.sample(EPISODES, 32).data["reward"].sum(axis=1).mean()
    if tables[STATES].size:
        states = learner.sample(STATES, 256).data
        value = action_values(agent.parameters, states).max(axis=1).mean()
    return Progress(seconds, agent.steps, greedy, actors_return, value, tables)


def dismiss_actors(learner: Learner, agent: Agent) -> None:
    learner.publish({"parameters": agent.parameters, "finished": True})
    # Actors that the replay ratio holds back can neither fetch this news nor flush, so keep
    # drawing. Once the actors have left, the ratio holds the draws back, and one times out.
    with contextlib.suppress(ReplayTimeoutError):
        while True:
            learner.sample(EXPERIENCE, 8_192, view=VIEW, timeout=1)


def main(seed: Seed = None, seconds: Seconds = TIME_LIMIT, steps: Steps = None) -> None:
    """Train on what the actors write to the server at REPLAY_ADDRESS."""
    start = time.monotonic()
    network_rng, check_rng, test_rng = np.random.default_rng(seed).spawn(3)
    agent = Agent(network_rng)
    check_envs = gymnasium.make_vec(ENVIRONMENT, CHECK_EPISODES)
    best, best_return = agent.parameters, 0.0
    with Learner(seed=seed) as learner:
        with showing_progress(learner.info(EXPERIENCE)) as show:
            for _ in train(learner, agent, start + seconds, steps or math.inf):
                greedy = greedy_return(agent.parameters, check_envs, check_rng)
                show(measure(learner, agent, time.monotonic() - start, greedy))
                if greedy > best_return:
                    best, best_return = agent.parameters, greedy
                if greedy >= SOLVED:
                    break

        outcome = "Solved" if best_return >= SOLVED else "Stopped at the limit, unsolved,"
        elapsed = time.monotonic() - start
        print(f"{outcome} after {agent.steps:,} learner steps and {elapsed:.1f} s.")
        # "sync" plays the plain environment, not the NumPy version that training used.
        test_envs = gymnasium.make_vec(ENVIRONMENT, TEST_EPISODES, vectorization_mode="sync")
        score = greedy_return(best, test_envs, test_rng)
        print(f"Mean return of {TEST_EPISODES} greedy {ENVIRONMENT} episodes: {score:.1f}")

        # Compose stops every container as soon as the first actor leaves. That is no failure.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dismiss_actors(learner, agent)


if __name__ == "__main__":
    run_program(main)
