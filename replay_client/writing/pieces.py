"""How many steps go in a request, and splitting steps that are too many."""

import numpy as np

from replay_common import limits
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import Steps

_USUAL_BYTES = limits.MIB
_USUAL_BYTES_TO_PACK = 4 * limits.MIB  # more, since they shrink before they are sent
_USUAL_STEPS = 16_384
_MOST_BYTES = 64 * limits.MIB  # unless one step is larger


def chunk_rows(schema: Schema, spec: TableSpec) -> int:
    """The most rows in a chunk of any field, or 0 if none is compressed."""
    return max(spec.codec(field).rows_per_chunk for field in schema.fields)


def request_steps(schema: Schema, spec: TableSpec) -> int:
    """How many steps fill a request. One call can add more than that."""
    room = _USUAL_BYTES_TO_PACK if chunk_rows(schema, spec) else _USUAL_BYTES
    steps = min(room / max(schema.row_bytes, 1), _USUAL_STEPS)
    if spec.ratio:  # a shard takes a request whole, so keep it to half of the tolerance
        steps = min(steps, spec.tolerance / spec.samples_per_insert / 2)
    return max(int(steps), 1)


def pieces(steps: Steps, schema: Schema) -> list[Steps]:
    """Pieces that each fit in a request, in the order of their stamps."""
    # At worst each step is a run of its own, with two observations.
    most = min(max(_MOST_BYTES // max(2 * schema.row_bytes, 1), 1), limits.MAX_REQUEST_RUNS)
    if steps.count <= most:
        return [steps]
    assert steps.stamps is not None
    order = np.argsort(steps.stamps)
    return [steps.select(np.sort(order[n : n + most])) for n in range(0, steps.count, most)]
