"""One actor against one learner, under a ratio."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

from tests.support import PATIENCE

SAMPLES_PER_INSERT, TOLERANCE = 4, 64
RATIO = {"samples_per_insert": SAMPLES_PER_INSERT, "tolerance": TOLERANCE}
_BATCH_STEPS = 40  # at most
_REQUEST_STEPS = 20  # at most


def keep_pace(actor, learner, table, write, steps, method, batch_size=40, view=None):
    """Draw while `write` inserts its `steps`, and require that neither side runs away."""
    # Shards that have yet to hear of each other's inserts may each cross the whole band.
    shards = len(learner.info(table).shards)
    most = shards * (2 * TOLERANCE + _BATCH_STEPS + _REQUEST_STEPS * SAMPLES_PER_INSERT)
    assert most < steps * SAMPLES_PER_INSERT - TOLERANCE, "an actor that never waited would pass"
    options = {"view": view, "timeout": PATIENCE}
    if method == "sample":
        stream = (learner.sample(table, batch_size, **options) for _ in itertools.count())
    else:
        stream = learner.batches(table, batch_size, **options)

    def write_and_flush():
        write()
        actor.flush(PATIENCE)

    with ThreadPoolExecutor() as pool, contextlib.closing(stream):
        writing = pool.submit(write_and_flush)
        for _ in stream:
            # `info` reads the shards one by one, so take each count from the side that is safe.
            before, now, after = (learner.info(table) for _ in range(3))
            assert before.inserted * SAMPLES_PER_INSERT - now.sampled <= most
            assert after.inserted * SAMPLES_PER_INSERT - now.sampled >= -TOLERANCE - _BATCH_STEPS
            if now.sampled >= steps * SAMPLES_PER_INSERT:
                break
        writing.result(PATIENCE)
