"""A queue of three stages that has stalled, for the tools to explain."""

import contextlib
import threading

import numpy as np

from replay_client import Actor, Ragged, ReplayError
from replay_server import Table
from tests.support.waiting import eventually

PROMPT = "\x1b[2J[/b] 2 + {} =\n"


def pipeline(name="work", stages=("generate", "score", "train"), **options):
    options = {"capacity": 100, "max_started": 6, "ragged": ["tokens"]} | options
    return Table(name, "queue", stages=stages, **options)


@contextlib.contextmanager
def waiting(address, call):
    """Keeps a call of an actor's waiting, on a thread."""

    def wait():
        with contextlib.suppress(ReplayError):
            call(actor)

    actor, thread = Actor(address), threading.Thread(target=wait)
    thread.start()
    try:
        yield
    finally:
        actor.close()
        thread.join()


@contextlib.contextmanager
def stalled(address, queue="work"):
    """A scorer hangs with 2 groups, and 3 more are ready for it. The others wait for that.

    1 group is ready at the last stage and 11 at the first. 1 has finished, 2 were dropped, and 3
    were redelivered.
    """
    with Actor(address) as actor:
        generate, score, train = actor.info(queue).stages

        def advance(count):
            lease = actor.take(queue, count, stage=generate, at_least=count)
            tokens = Ragged([np.arange(n + 1) for n in range(2 * count)])
            lease.ack({"tokens": tokens}, sizes=[2] * count, version=7)

        actor.insert_batch(queue, {"prompt": [PROMPT.format(n) for n in range(20)]})
        actor.take(queue, 3, stage=generate, at_least=3).release()
        advance(4)
        rewards = {"reward": np.full(8, 0.5, np.float32)}
        actor.take(queue, 4, stage=score).ack(rewards, keep=[True, False, False, True])
        actor.take(queue, 1, stage=train).ack()
        advance(5)
        hung = actor.take(queue, 2, stage=score)
        with (
            waiting(address, lambda other: other.take(queue, 1, stage=generate)),
            waiting(address, lambda other: other.take(queue, 4, stage=train)),
        ):
            eventually(lambda: len(actor.info(queue).waiting) == 2)
            yield hung
