"""How many steps go in a request, and splitting steps that are too many."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, sizes_of, spans
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import Steps

USUAL_BYTES = 2 * limits.MIB
_USUAL_BYTES_TO_PACK = 4 * limits.MIB  # more, since they shrink before they are sent
USUAL_STEPS = 16_384
_MOST_BYTES = 64 * limits.MIB  # unless one step is larger
_FIELD_OVERHEAD = 256  # about the most that a shard needs to keep one value, beside its bytes


def chunk_rows(schema: Schema, spec: TableSpec) -> int:
    """The most rows in a chunk of any field, or 0 if none is compressed."""
    return max(spec.codec(field).rows_per_chunk for field in schema.fields)


def request_steps(schema: Schema, spec: TableSpec) -> int:
    """How many steps fill a request. One call can add more than that."""
    room = _USUAL_BYTES_TO_PACK if chunk_rows(schema, spec) else USUAL_BYTES
    steps = min(room / max(schema.row_bytes, 1), USUAL_STEPS)
    if spec.ratio:  # a shard takes a request whole, so keep it to half of the tolerance
        steps = min(steps, spec.tolerance / spec.samples_per_insert / 2)
    return max(int(steps), 1)


def split_requests(steps: Steps, schema: Schema) -> list[Steps]:
    """Parts that each fit in a request, in the order of their stamps."""
    # At worst each step is a run of its own, with two observations.
    most = min(max(_MOST_BYTES // max(2 * schema.row_bytes, 1), 1), limits.MAX_REQUEST_RUNS)
    if schema.varying:
        most = min(most, limits.MAX_REQUEST_BLOBS // (2 * len(schema.varying)))
    elif steps.count <= most:
        return [steps]
    sizes = 2 * steps.blob_bytes(schema.varying)
    if steps.count <= most and sizes.sum() <= _MOST_BYTES:
        return [steps]
    order = steps.order()
    assert order is not None
    return [steps.select(np.sort(order[span])) for span in spans(sizes[order], most, _MOST_BYTES)]


class BlobScale:
    """Weighs the fields that vary in size: it refuses a step that no shard could hold, and tells
    how much of a request the others fill.
    """

    def __init__(
        self, schema: Schema, request_steps: int, max_bytes: int, ask_again: Callable[[], int]
    ) -> None:
        """`ask_again` gives `max_bytes` as it is now, which an admin may have raised."""
        self._schema, self._steps_per_byte = schema, request_steps / USUAL_BYTES
        self._room, self._ask_again = self._room_in(max_bytes), ask_again

    def _room_in(self, max_bytes: int) -> int:
        room = max_bytes - _FIELD_OVERHEAD * len(self._schema.fields)
        has_two = self._schema.varying[0] < self._schema.obs_fields  # a step has two observations
        return room // 2 if has_two else room

    def weigh(self, copies: Sequence[Any], steps: int = 1) -> float:
        """The steps that one call counts as. `copies` are of the schema's first fields, or all."""
        blobs = [copies[number] for number in self._schema.varying if number < len(copies)]
        if blobs and isinstance(blobs[0], bytes):
            largest = total = sum(map(len, blobs))
        else:
            sizes = sum(map(sizes_of, blobs), np.zeros(steps, np.int64))
            largest, total = sizes.max(), sizes.sum()
        self.check(int(largest))
        return self.as_steps(steps, int(total))

    def as_steps(self, steps: int, blob_bytes: int) -> float:
        return steps + blob_bytes * self._steps_per_byte

    def check(self, blob_bytes: int) -> None:
        """For the largest step of a call."""
        if blob_bytes:
            size = blob_bytes + self._schema.row_bytes
            limits.within("bytes in one item", size, limits.MAX_ITEM_BYTES)
            if blob_bytes > self._room:
                self._room = self._room_in(self._ask_again())
            limits.within(
                "bytes in one item, given a shard's share of max_bytes", blob_bytes, self._room
            )


def check_first_call(schema: Schema, values: list[Array], max_bytes: int) -> None:
    """Weighs a table's first call, as `flatten` gives it, so that one too large fixes no schema."""
    if schema.varying and max_bytes:  # 0 is from a shard that has no such fields anyway
        scale = BlobScale(schema, 1, max_bytes, lambda: max_bytes)
        blobs = [each.reshape(-1) for each in values]
        if steps := min(len(blobs[number]) for number in schema.varying):
            for rows in slice(steps), slice(-steps, None):  # an episode has one more observation
                scale.weigh([each[rows] for each in blobs], steps)
