"""How many steps go in a request, and splitting steps that are too many."""

import numpy as np

from replay_client import limits
from replay_client.data.arrays import Array
from replay_client.data.chunks import rows_per_chunk
from replay_client.data.schema import Schema
from replay_client.data.spec import TableSpec
from replay_client.data.steps import Steps

_USUAL_BYTES = limits.MIB
_USUAL_STEPS = 16_384
_MOST_BYTES = 64 * limits.MIB  # unless one step is larger


def chunk_rows(schema: Schema, spec: TableSpec) -> int:
    """The most rows in a chunk of any field, or 0 if none is compressed."""
    return max((rows_per_chunk(f.row_bytes) for f in schema.fields if spec.chunked(f)), default=0)


def request_steps(schema: Schema, spec: TableSpec) -> int:
    """How many steps fill a request. One call can add more than that."""
    room = _USUAL_BYTES * (4 if chunk_rows(schema, spec) else 1)
    steps = min(room / max(schema.row_bytes, 1), _USUAL_STEPS)
    if spec.samples_per_insert:  # a shard lets a whole request in, however large
        steps = min(steps, spec.tolerance / spec.samples_per_insert / 2)
    return max(int(steps), 1)


def pieces(steps: Steps, schema: Schema) -> list[Steps]:
    """Pieces that each fit in a request, in the order of their stamps."""
    # At worst each step is a run of its own, with two observations.
    most = min(max(_MOST_BYTES // max(2 * schema.row_bytes, 1), 1), limits.MAX_REQUEST_RUNS)
    if steps.count <= most:
        return [steps]
    if steps.runs is None:
        return [steps.select_items(slice(n, n + most)) for n in range(0, steps.count, most)]
    assert steps.stamps is not None
    order = np.argsort(steps.stamps)
    return [_select(steps, np.sort(order[n : n + most])) for n in range(0, steps.count, most)]


def _select(steps: Steps, chosen: Array) -> Steps:
    """The steps at these rising places, which must be consecutive within each run."""
    assert steps.runs is not None and steps.stamps is not None
    ends = np.cumsum(steps.runs["length"])
    run_of = np.searchsorted(ends, chosen, side="right")
    numbers, firsts, lengths = np.unique(run_of, return_index=True, return_counts=True)
    runs = steps.runs[numbers]
    runs["start"] += chosen[firsts] - (ends[numbers] - runs["length"])
    runs["ending"] *= chosen[firsts] + lengths == ends[numbers]
    runs["length"] = lengths
    before = chosen + run_of  # each run has one more observation than steps
    observations = np.insert(before + 1, firsts, before[firsts])
    return Steps(
        len(chosen),
        [column.take(observations, axis=0) for column in steps.obs],
        [column.take(chosen, axis=0) for column in steps.rest],
        runs,
        None if steps.priorities is None else steps.priorities[chosen],
        steps.stamps[chosen],
    )
