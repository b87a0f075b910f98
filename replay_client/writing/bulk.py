"""Whole batches and whole episodes, checked at once and sent in pieces."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replay_client.session.shard import log
from replay_client.writing.outbox import Outbox
from replay_client.writing.request_size import USUAL_BYTES, check_first_call
from replay_client.writing.writer import endings
from replay_common import limits
from replay_common.arrays import RAGGED_ADVICE, Array, as_array, as_rows, spans
from replay_common.errors import InvalidInputError, UnavailableError
from replay_common.field_types import FieldTypes
from replay_common.nests import Branch, Nest, child_path, count_rows, fields_of, flatten
from replay_common.priorities import checked_priorities
from replay_common.schema import Schema
from replay_common.steps import RUN, TRUNCATED, Steps

_EPISODE_KEYS = ("obs", "action", "reward", "terminated", "truncated")


def insert_batch(outbox: Outbox, batch: Any, priorities: Any) -> None:
    def checked(schema: Schema) -> tuple[list[Array], Array | None]:
        count = count_rows(schema.parts["item"], batch)
        columns = [as_rows(array) for array in flatten(schema.parts["item"], batch, (count,))]
        if priorities is None:
            return columns, None
        return columns, checked_priorities(priorities, count, "items", outbox.spec.max_priority)

    schema = outbox.declaration.existing(episodic=False)
    if schema is None:
        proposal = Schema({"item": outbox.spec.field_types.infer(batch, "item", batched=True)})
        if not len((first := checked(proposal)[0])[0]):
            return  # an empty batch fixes no schema
        check_first_call(proposal, first, outbox.declaration.max_bytes)
        schema = outbox.declaration.declare(False, lambda: proposal)
        warn_of_lists(schema)
    columns, magnitudes = checked(schema)
    _send(outbox, Steps(len(columns[0]), [], columns, priorities=magnitudes))


def insert_episode(outbox: Outbox, episode: Any, priorities: Any) -> None:
    keys = list(episode) if isinstance(episode, Mapping) else []
    if set(keys) - {"extras"} != set(_EPISODE_KEYS):
        raise InvalidInputError(
            f"an episode is a dict with the keys {list(_EPISODE_KEYS)} and perhaps 'extras'; "
            f"got {keys or type(episode).__name__}"
        )
    shape = as_array(episode["terminated"], "terminated").shape
    if len(shape) != 1 or not shape[0]:
        raise InvalidInputError(f"terminated: expected one or more steps, got shape {shape}")
    (count,), spec = shape, outbox.spec
    ended = endings(episode["terminated"], episode["truncated"], shape)
    if ended[:-1].any():
        raise InvalidInputError(
            f"step {np.flatnonzero(ended)[0]} of {count} is terminated or truncated, "
            f"but only an episode's last step may be: insert one episode at a time"
        )
    if spec.traits.whole_episodes and count > (least := spec.share(spec.shards - 1)):
        raise spec.too_long(count, f"a capacity of {least:,} steps")
    if priorities is not None:
        priorities = checked_priorities(priorities, count, "steps", spec.max_priority)
    names = [
        name for name in ("obs", "action", "reward", "extras") if episode.get(name) is not None
    ]

    def checked(schema: Schema) -> list[Array]:
        if names != list(schema.parts):
            raise InvalidInputError(f"table {spec.name!r} holds {list(schema.parts)}; got {names}")
        return [
            as_rows(array)
            for name, nest in schema.parts.items()
            for array in flatten(nest, episode[name], (count + (name == "obs"),))
        ]

    def propose() -> Schema:
        parts = dict.fromkeys(["obs", "action", "reward", *names])
        types = spec.field_types
        values = {n: stacked(episode[n], n, count + (n == "obs"), types) for n in parts}
        schema = Schema(
            {name: types.infer(value, name, batched=True) for name, value in values.items()}
        )
        check_first_call(schema, checked(schema), outbox.declaration.max_bytes)
        return schema

    schema = outbox.declaration.declare(True, propose)
    columns, split = checked(schema), schema.obs_fields
    name = outbox.new_episode_names(1)[0]
    run = np.array([(0, name, 0, count, ended[-1] or TRUNCATED)], RUN)
    _send(outbox, Steps(count, columns[:split], columns[split:], run, priorities))


def stacked(value: Any, path: str, rows: int, types: FieldTypes, depth: int = 0) -> Any:
    """A list built by appending each row's array is one field, and not a field for each row."""
    if isinstance(value, Mapping) and depth < limits.MAX_NESTING:
        return {
            k: stacked(v, child_path(path, k), rows, types, depth + 1) for k, v in value.items()
        }
    if not isinstance(value, list) or len(value) != rows or types.is_ragged(path):
        return value
    if not any(isinstance(entry, Mapping) for entry in value):
        try:
            array = as_array(value, path)
        except InvalidInputError:  # its entries differ, so they are no rows
            return value
        if array.shape[1:2] != (rows,):
            return array
    raise InvalidInputError(
        f"{path}: this list of {rows} could hold the rows, or separate fields. Stack the rows "
        f"into arrays with np.stack, or give separate fields as a tuple or a dict. {RAGGED_ADVICE}"
    )


def warn_of_lists(schema: Schema) -> None:
    """Call this when a batch has fixed a schema."""
    for path in _lists_like_rows(schema.parts["item"]):
        log.warning(
            "%s is a list, so each of its entries is a field, with the batch along its first "
            "axis. If they are rows, stack them. If they are fields, a tuple says so",
            path,
        )


def _lists_like_rows(nest: Nest) -> Iterator[str]:
    """The paths of lists whose entries are all alike, which the user may have meant as rows."""
    if isinstance(nest, Branch):
        shapes = {tuple((f.dtype, f.shape) for f in fields_of(child)) for child in nest.children}
        if nest.kind == "list" and len(nest.children) > 1 and len(shapes) == 1:
            yield nest.path
        else:
            for child in nest.children:
                yield from _lists_like_rows(child)


def _send(outbox: Outbox, steps: Steps) -> None:
    """`steps` are items or one run, in the caller's memory. An error may leave the first pieces."""
    assert outbox.schema is not None
    if not outbox.scale and 0 < steps.count <= outbox.request_steps:  # the usual call, and quicker
        if outbox.has_shelves:
            return outbox.commit_items(steps)
        return outbox.commit_steps(_piece(steps, 0, steps.count), 0)
    sizes, stop = steps.blob_bytes(outbox.schema.varying), 0
    if outbox.scale:
        outbox.scale.check(int(sizes.max(initial=0)))
    try:
        for span in spans(sizes, outbox.request_steps, USUAL_BYTES):
            if span.start:
                outbox.make_room()
            stop = span.stop
            outbox.commit_steps(_piece(steps, span.start, stop), int(sizes[span].sum()))
    except BaseException as error:
        if steps.runs is not None:
            outbox.truncate(steps.runs["episode"].tolist())
        if isinstance(error, UnavailableError):
            raise UnavailableError(
                f"{error}. Only the first {stop:,} of this call's {steps.count:,} steps were taken"
            ) from None
        raise


def _piece(steps: Steps, start: int, stop: int) -> Steps:
    piece = Steps(
        stop - start,
        [rows[start : stop + 1].copy() for rows in steps.obs],
        [rows[start:stop].copy() for rows in steps.rest],
        priorities=None if steps.priorities is None else steps.priorities[start:stop],
    )
    if steps.runs is not None:
        piece.runs = steps.runs.copy()
        piece.runs["start"], piece.runs["length"] = start, piece.count
        if stop < steps.count:
            piece.runs["ending"] = 0
    return piece
