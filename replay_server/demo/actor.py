"""An actor that plays CartPole at random and writes every step to all the demo's tables."""

import signal
import threading

import gymnasium

from replay_client import Actor
from replay_server.demo import TABLES


def play(actor: Actor, stop: threading.Event) -> int:
    """Write whole episodes until `stop` is set, and return the number of steps."""
    env = gymnasium.make("CartPole-v1")
    writers = [actor.writer(table.name) for table in TABLES]
    steps = 0
    while not stop.is_set():
        obs, _ = env.reset()
        for writer in writers:
            writer.reset(obs)
        terminated = truncated = False
        while not (terminated or truncated):
            action = env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            for writer in writers:
                writer.step(action, obs, reward, terminated, truncated)
            steps += 1
    return steps


def main() -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    print("Playing CartPole-v1", flush=True)
    with Actor() as actor:
        steps = play(actor, stop)
    print(steps, "steps written")


if __name__ == "__main__":
    main()
