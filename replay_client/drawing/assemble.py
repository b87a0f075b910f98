"""Turns the shards' parts into batches, nested as the data went in."""

from typing import Any, NamedTuple

import numpy as np

from replay_client.batch import Anneal, Batch
from replay_common.arrays import Array, picked
from replay_common.chunks import Chunks
from replay_common.drawn import Drawn, Label
from replay_common.errors import ReplayError
from replay_common.nests import Branch, unflatten
from replay_common.views.choice import Choice, only


class Unweighted(NamedTuple):
    """A batch without its weights. They come last, so that an `Anneal` counts only the batches
    that the user gets.
    """

    data: Any
    keys: Array
    probabilities: Array
    log_weights: Array | None  # for a beta of 1; None if all weights are 1

    def weighted(self, beta: float | Anneal) -> Batch:
        exponent = beta._advance() if isinstance(beta, Anneal) else beta
        if self.log_weights is None:
            weights = np.ones(len(self.keys), np.float32)
        else:
            weights = np.exp(self.log_weights * exponent).astype(np.float32)
        return Batch(self.data, self.keys, self.probabilities, weights)


def assemble(
    parts: list[Drawn], order: Array | None, choice: Choice, batches: int
) -> list[Unweighted]:
    """`order` picks the draws from the parts end to end, or is None for all as they stand.

    The results share no memory.
    """
    drawn = _concatenate(parts)
    choice.view.check_batch(drawn, choice.step)
    drawn.outputs = only(choice.view.arrange(drawn.outputs, order), choice.labels)
    keys = picked(drawn.keys, order).reshape(batches, -1)
    probabilities = picked(drawn.probabilities, order).reshape(batches, -1)
    ratios = np.minimum.reduce(probabilities, 1, keepdims=True) / probabilities
    log_weights = [None] * batches if ratios.min() == 1 else np.log(ratios)
    data = nested(drawn, choice, batches)
    return list(map(Unweighted, data, keys, probabilities, log_weights))


def nested(drawn: Drawn, choice: Choice, batches: int | None) -> list[Any]:
    """The data of each batch; or with None, of the only draw, without a batch axis."""
    drawn.unpack()
    nests, fields = choice.nests, drawn.schema.fields
    columns: dict[str, list[Any]] = {name: [] for name in choice.fieldless}
    for (name, number), values in _decoded(drawn, batches).items():
        if batches is None:
            values = [values[0, ...].copy() if number is None else fields[number].only(values)]
        columns.setdefault(name, []).append(values)
    data = {
        name: [unflatten(nest, (each[n] for each in arrays)) for n in range(batches or 1)]
        if isinstance(nest := nests.get(name), Branch)
        else arrays[0]
        for name, arrays in columns.items()
    }
    if not drawn.schema.episodic:
        return list(data["item"])
    return [{name: each[n] for name, each in data.items()} for n in range(batches or 1)]


def _decoded(drawn: Drawn, batches: int | None) -> dict[Label, Any]:
    """The outputs as users get them, with a first axis for the batches if there are any."""
    outputs, decoded = drawn.outputs, dict.fromkeys(drawn.outputs)
    for (name, number), rows in outputs.items():
        lead = (len(rows),) if batches is None else (batches, len(rows) // batches)
        if number is None:
            decoded[name, None] = rows.reshape(lead + rows.shape[1:])
            continue
        field, axes = drawn.schema.fields[number], lead + rows.shape[1:-1]
        if field.varies and name == "obs" and ("next_obs", number) in outputs:
            both = field.decode_all([rows, outputs["next_obs", number]], axes)
            decoded[name, number], decoded["next_obs", number] = both
        elif decoded[name, number] is None:
            decoded[name, number] = field.decode(rows, axes)
    return decoded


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
                    part.outputs[label] = rows + offset * (rows != 0)  # row 0 is padding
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
