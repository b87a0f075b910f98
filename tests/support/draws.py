"""Reading a table through a learner."""

import contextlib
import itertools

import numpy as np

from tests.support.waiting import PATIENCE


def draw(learner, method, table, batch_size, count, **options):
    """Return `count` batches, by the `method` "sample" or "batches"."""
    if method == "sample":
        return [
            learner.sample(table, batch_size, timeout=PATIENCE, **options) for _ in range(count)
        ]
    stream = learner.batches(table, batch_size, timeout=PATIENCE, **options)
    with contextlib.closing(stream):
        return list(itertools.islice(stream, count))


def keys_and_chances(learner, table, count):
    """Return the keys and probabilities of a table's `count` integer items, in their order."""
    batch = learner.sample(table, 2000, timeout=PATIENCE)
    values, first = np.unique(batch.data, return_index=True)
    assert len(values) == count, f"drew {values}"
    return batch.keys[first], batch.probabilities[first]
