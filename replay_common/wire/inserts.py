"""Steps and priorities in messages."""

from collections.abc import Mapping

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, Rows
from replay_common.chunks import Chunks
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.priorities import checked_priorities
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import (
    RUN,
    TERMINATED,
    TRUNCATED,
    ChunkedSteps,
    Insertion,
    LatePriorities,
    Steps,
    rows_by_run,
)
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_common.wire.framing import Frame, frame, frame_columns

_RUN_TENSORS = {
    "episode": ("episodes", "uint64"),
    "start": ("starts", "int64"),
    "length": ("lengths", "int64"),
    "ending": ("endings", "uint8"),
}
_MAX_STEP_NUMBER = 1 << 62


def pack_steps(steps: Steps, schema: Schema, spec: TableSpec) -> ChunkedSteps:
    packed = {}
    lengths = [rows_by_run(steps.runs, steps.count, is_obs) for is_obs in (False, True)]
    for number, (field, rows) in enumerate(zip(schema.fields, steps.columns, strict=True)):
        if chunks := spec.codec(field).pack(rows, lengths[number < schema.obs_fields]):
            packed[number] = chunks
    return ChunkedSteps(steps, packed)


def write_steps(place: int, packed: ChunkedSteps, schema: Schema) -> Frame:
    """As field number `place` of a message."""
    steps = packed.steps
    message = pb.Steps(count=steps.count)
    if steps.runs is not None:
        for name, (tensor, _) in _RUN_TENSORS.items():
            tensors.write_array(getattr(message.runs, tensor), steps.runs[name])
    if steps.priorities is not None:
        missing = np.isnan(steps.priorities)
        if not missing.all():
            tensors.write_array(message.priorities, np.where(missing, 0, steps.priorities))
            if missing.any():
                tensors.write_array(message.unprioritized, missing)
    if steps.stamps is not None:
        tensors.write_array(message.stamps, steps.stamps)
    columns = [packed.chunks.get(number, rows) for number, rows in enumerate(steps.columns)]
    return frame(
        place, message, *frame_columns(pb.Steps.COLUMNS_FIELD_NUMBER, schema.fields, columns)
    )


def read_steps(
    message: pb.Steps, schema: Schema, spec: TableSpec, sender: int, *, trusted: bool = False
) -> ChunkedSteps:
    """`trusted` steps come from the shard's own checksummed files, and were checked before."""
    count = limits.whole_number("steps in one request", message.count, 1, limits.MAX_REQUEST_STEPS)
    if message.HasField("runs") != schema.episodic:
        holds = "episodes, so steps need" if schema.episodic else "plain items, which have no"
        raise InvalidInputError(f"table {spec.name!r} holds {holds} runs")
    if len(message.columns) != len(schema.fields):
        raise InvalidInputError(
            f"expected a column for each of {len(schema.fields)} fields, got {len(message.columns)}"
        )
    runs = _read_runs(message.runs, count, sender) if schema.episodic else None
    obs_rows = count + (0 if runs is None else len(runs))
    heights = [obs_rows] * schema.obs_fields + [count] * (len(schema.fields) - schema.obs_fields)
    size = sum(rows * field.row_bytes for rows, field in zip(heights, schema.fields, strict=True))
    if not trusted:
        limits.within("unpacked bytes in one request", size, limits.MAX_REQUEST_BYTES)
    if not trusted and runs is not None:
        limits.within("runs in one request", len(runs), limits.MAX_REQUEST_RUNS)
        if len(runs) > 1 and len(np.unique(runs["episode"])) < len(runs):
            raise InvalidInputError("runs.episodes: an episode may have one run in a request")

    columns: list[Array] = []
    packed = {}
    lengths = [rows_by_run(runs, count, is_obs) for is_obs in (False, True)]
    for number, (field, rows) in enumerate(zip(schema.fields, heights, strict=True)):
        sent = read_column(message.columns[number], field, rows)
        cells, chunks = spec.codec(field).receive(
            sent, lengths[number < schema.obs_fields], trusted
        )
        columns.append(cells)
        if chunks is not None:
            packed[number] = chunks
    steps = Steps(count, columns[: schema.obs_fields], columns[schema.obs_fields :], runs)
    if message.HasField("priorities"):
        steps.priorities = _read_priorities(message.priorities, spec, count, trusted)
        if message.HasField("unprioritized"):
            missing = tensors.read_vector(message.unprioritized, "bool", "unprioritized", count)
            steps.priorities[missing.view(np.uint8) != 0] = np.nan
    if message.HasField("stamps"):
        steps.stamps = _read_stamps(message.stamps, count, runs)
    return ChunkedSteps(steps, packed)


def read_column(column: pb.Column, field: Field, rows: int) -> Rows | Chunks:
    if not column.HasField("chunks"):
        if field.varies:
            raise InvalidInputError(f"{field.path}: this field varies in size: send it as chunks")
        return tensors.read_rows(column.plain, field, (rows,))
    limits.within(f"{field.path}: chunks", len(column.chunks.blobs), rows)
    return tensors.read_chunks(column.chunks, field.path)


def _read_runs(message: pb.Runs, count: int, sender: int) -> Array:
    lengths = tensors.read_vector(message.lengths, "int64", "runs.lengths")
    if not 0 < len(lengths) <= count or not 1 <= lengths.min() <= lengths.max() <= count:
        raise InvalidInputError(f"runs.lengths: each run takes from 1 to all {count:,} steps")
    if lengths.sum() != count:
        raise InvalidInputError(f"runs.lengths add up to {lengths.sum():,}, not to {count:,}")
    runs = np.empty(len(lengths), RUN)
    runs["sender"] = sender
    for name, (tensor, dtype) in _RUN_TENSORS.items():
        runs[name] = tensors.read_vector(getattr(message, tensor), dtype, tensor, len(runs))
    if runs["start"].min() < 0 or runs["start"].max() > _MAX_STEP_NUMBER:
        raise InvalidInputError(f"runs.starts must be from 0 to {_MAX_STEP_NUMBER:,}")
    if runs["ending"].max() > TERMINATED | TRUNCATED:
        raise InvalidInputError("runs.endings must be from 0 to 3")
    return runs


def _read_stamps(tensor: pb.Tensor, count: int, runs: Array | None) -> Array:
    stamps = tensors.read_vector(tensor, "int64", "stamps", count)
    rising = stamps[1:] > stamps[:-1]
    if runs is not None:
        rising[np.cumsum(runs["length"][:-1]) - 1] = True  # from one run to the next
    if not rising.all():
        raise InvalidInputError("stamps must rise within a run")
    return stamps


def _read_priorities(
    tensor: pb.Tensor, spec: TableSpec, count: int, trusted: bool = False
) -> Array:
    values = tensors.read_vector(tensor, "float64", "priorities", count)
    if trusted:  # they may be from a time when alpha was lower, and allowed more
        values = values.clip(-spec.max_priority, spec.max_priority)
    return checked_priorities(values, count, "steps", spec.max_priority)


def read_insertion(
    request: pb.InsertRequest,
    schema: Schema,
    spec: TableSpec,
    sender: int,
    *,
    trusted: bool = False,
) -> Insertion:
    limits.within("episodes to truncate", len(request.cut), limits.MAX_OPEN_EPISODES)
    insertion = Insertion(sender, request.sequence, request.tally, request.cut[:])
    if request.HasField("steps"):
        insertion.packed = read_steps(request.steps, schema, spec, sender, trusted=trusted)
    if request.HasField("late"):
        insertion.late = _read_late(request.late, spec, trusted)
    return insertion


def write_late(message: pb.LatePriorities, late: LatePriorities) -> None:
    tensors.write_array(message.stamps, late.stamps)
    tensors.write_array(message.priorities, late.priorities)
    tensors.write_array(message.awaited, late.awaited)


def _read_late(message: pb.LatePriorities, spec: TableSpec, trusted: bool) -> LatePriorities:
    stamps = tensors.read_vector(message.stamps, "int64", "late.stamps")
    awaited = tensors.read_vector(message.awaited, "int64", "late.awaited")
    limits.within("late priorities", max(len(stamps), len(awaited)), limits.MAX_AWAITED_STEPS)
    priorities = _read_priorities(message.priorities, spec, len(stamps), trusted)
    return LatePriorities(stamps, priorities, awaited)


def write_updates(message: pb.Updates, keys: Array, values: Mapping[int | None, Array]) -> None:
    """`values` are by the numbers of their fields. None stands for the priorities."""
    tensors.write_array(message.keys, keys)
    for number, array in values.items():
        tensor = message.priorities if number is None else message.fields.add(field=number).tensor
        tensors.write_array(tensor, array)


def read_updates(message: pb.Updates, spec: TableSpec) -> tuple[Array, Array]:
    keys = _read_keys(message)
    return keys, _read_priorities(message.priorities, spec, len(keys))


def read_written(
    message: pb.Updates, spec: TableSpec, schema: Schema
) -> tuple[Array, dict[int, Rows]]:
    keys, fields = _read_keys(message), {}
    if message.HasField("priorities"):
        raise InvalidInputError("updates have priorities or fields, not both")
    for output in message.fields if schema else ():  # or it restarted empty, and all are stale
        limits.within("the number of a field", output.field, len(schema.fields) - 1)
        spec.check_mutable(field := schema.fields[output.field])
        fields[output.field] = tensors.read_rows(output.tensor, field, keys.shape)
    return keys, fields


def _read_keys(message: pb.Updates) -> Array:
    keys = tensors.read_vector(message.keys, "int64", "keys")
    limits.within("keys in one request", len(keys), limits.MAX_REQUEST_STEPS)
    return keys
