"""Turns the shards' parts into batches, nested as the data went in."""

from typing import Any, NamedTuple

import numpy as np

from replay_client import limits
from replay_client.batch import Anneal, Batch
from replay_client.data.arrays import Array, dtype_named, ranges
from replay_client.data.chunks import Chunks
from replay_client.data.drawn import Drawn, Label
from replay_client.data.schema import Branch, unflatten
from replay_client.data.spec import draw_bytes
from replay_client.errors import ReplayError
from replay_client.views import Episodes, Transitions, View


class Unweighted(NamedTuple):
    """Weights come last, so that an `Anneal` counts the batches that the user really gets."""

    data: Any
    keys: Array
    probabilities: Array
    log_weights: Array | None  # for a beta of 1, unless all are 0

    def weighted(self, beta: float | Anneal) -> Batch:
        exponent = beta._advance() if isinstance(beta, Anneal) else beta
        if self.log_weights is None:
            weights = np.ones(len(self.keys), np.float32)
        else:
            weights = np.exp(self.log_weights * exponent).astype(np.float32)
        return Batch(self.data, self.keys, self.probabilities, weights)


def assemble(
    parts: list[Drawn], order: Array | None, view: View | None, batches: int
) -> list[Unweighted]:
    """`order` picks the draws from the parts end to end. The results share no memory."""
    drawn = _concatenate(parts)
    _check_size(drawn, view)
    if isinstance(view, Episodes):
        order = np.arange(len(drawn.keys)) if order is None else order
        drawn.outputs = _shape_episodes(drawn.outputs, order, view.packed)
    else:
        drawn.outputs = {label: _picked(rows, order) for label, rows in drawn.outputs.items()}
    drawn.unpack()
    has_next = isinstance(view, Transitions) or (isinstance(view, Episodes) and view.packed)
    keys = _picked(drawn.keys, order).reshape(batches, -1)
    probabilities = _picked(drawn.probabilities, order).reshape(batches, -1)
    ratios = np.minimum.reduce(probabilities, 1, keepdims=True) / probabilities
    log_weights = [None] * batches if ratios.min() == 1 else np.log(ratios)
    data = nested(drawn, has_next, batches)
    return list(map(Unweighted, data, keys, probabilities, log_weights))


def nested(drawn: Drawn, has_next: bool, batches: int | None) -> list[Any]:
    """The data of each batch; or with None, of the only draw, without a batch axis."""
    schema = drawn.schema
    nests = schema.parts | {"next_obs": schema.parts["obs"]} if has_next else schema.parts
    columns: dict[str, list[Any]] = {name: [] for name in nests}  # some may have no fields
    for (name, number), array in drawn.outputs.items():
        lead = (len(array),) if batches is None else (batches, len(array) // batches)
        if number is None:
            array = array.reshape(lead + array.shape[1:])
        else:
            field = schema.fields[number]
            shape = lead + array.shape[1:-1] + field.shape
            array = np.ndarray(shape, dtype_named(field.dtype), array)
        columns.setdefault(name, []).append(array if batches else [array[0, ...].copy()])
    values = {
        name: [unflatten(nest, (each[n] for each in arrays)) for n in range(batches or 1)]
        if isinstance(nest := nests.get(name), Branch)
        else arrays[0]
        for name, arrays in columns.items()
    }
    if not schema.episodic:
        return list(values["item"])
    return [{name: each[n] for name, each in values.items()} for n in range(batches or 1)]


def _check_size(drawn: Drawn, view: View | None) -> None:
    """Each shard has checked its own part alone, and before any padding."""
    schema, what, steps = drawn.schema, "bytes in one batch", len(drawn.keys)
    step_bytes = draw_bytes(view, schema)
    if isinstance(view, Episodes):
        lengths = drawn.outputs["length", None]
        if view.packed:
            steps = int(lengths.sum())
            step_bytes += sum(field.row_bytes for field in schema.fields[: schema.obs_fields])
        else:
            steps *= int(lengths.max()) + 1
            step_bytes += 3  # the mask and the two flags
            what += (
                f", with each episode padded to {lengths.max():,} steps "
                f"(Episodes(packed=True) adds no padding)"
            )
    limits.within(what, steps * step_bytes, limits.MAX_BATCH_BYTES)


def _picked(array: Array, order: Array | None) -> Array:
    return array.copy() if order is None else array.take(order, axis=0)


def _concatenate(parts: list[Drawn]) -> Drawn:
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(part.schema is not first.schema and part.schema != first.schema for part in parts):
        raise ReplayError("the shards disagree on the table's schema: restart them together")
    chunks = {}
    for number in first.chunks:
        offset = 0
        for part in parts:
            for label, rows in part.outputs.items():
                if label[1] == number:
                    part.outputs[label] = rows + offset * (rows != 0)
            offset += int(part.chunks[number].rows.sum())
        chunks[number] = Chunks(
            [blob for part in parts for blob in part.chunks[number].blobs],
            np.concatenate([part.chunks[number].rows for part in parts]),
        )
    return Drawn(
        first.schema,
        {label: np.concatenate([part.outputs[label] for part in parts]) for label in first.outputs},
        chunks,
        np.concatenate([part.keys for part in parts]),
        np.concatenate([part.probabilities for part in parts]),
    )


def _shape_episodes(outputs: dict[Label, Array], order: Array, packed: bool) -> dict[Label, Array]:
    """From episodes end to end, in which `obs` has a row more for each."""
    lengths = outputs.pop(("length", None))
    firsts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
    steps = ranges(firsts, lengths)
    shaped: dict[Label, Array] = {}
    if packed:
        before = ranges(firsts + order, lengths)
        for (name, number), rows in outputs.items():
            shaped[name, number] = rows.take(before if name == "obs" else steps, axis=0)
            if name == "obs":
                shaped["next_obs", number] = rows.take(before + 1, axis=0)
    else:
        seen = np.arange(lengths.max() + 1) <= lengths[:, None]  # [batch, time + 1]
        mask = seen[:, 1:].copy()
        observations = ranges(firsts + order, lengths + 1)
        for (name, number), rows in outputs.items():
            real, picks = (seen, observations) if name == "obs" else (mask, steps)
            shaped[name, number] = np.zeros(real.shape + rows.shape[1:], rows.dtype)
            shaped[name, number][real] = rows.take(picks, axis=0)
        shaped["mask", None] = mask
    shaped["length", None] = lengths
    return shaped
