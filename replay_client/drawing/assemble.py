"""Turns the shards' parts into batches, nested as the data went in."""

from typing import Any, NamedTuple

import numpy as np

from replay_client.batch import Anneal, Batch
from replay_common.arrays import Array
from replay_common.chunks import Chunks
from replay_common.drawn import Drawn
from replay_common.draws import step_bytes
from replay_common.errors import ReplayError
from replay_common.nests import Branch, unflatten
from replay_common.views.view import View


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


def assemble(parts: list[Drawn], order: Array, view: View, batches: int) -> list[Unweighted]:
    """`order` picks the draws from the parts end to end. The results share no memory."""
    drawn = _concatenate(parts)
    view.check_batch(drawn, step_bytes(drawn.schema))
    drawn.outputs = view.arrange(drawn.outputs, order)
    drawn.unpack()
    keys = drawn.keys.take(order).reshape(batches, -1)
    probabilities = drawn.probabilities.take(order).reshape(batches, -1)
    ratios = np.minimum.reduce(probabilities, 1, keepdims=True) / probabilities
    log_weights = [None] * batches if ratios.min() == 1 else np.log(ratios)
    data = nested(drawn, view, batches)
    return list(map(Unweighted, data, keys, probabilities, log_weights))


def nested(drawn: Drawn, view: View, batches: int | None) -> list[Any]:
    """The data of each batch; or with None, of the only draw, without a batch axis."""
    schema = drawn.schema
    nests = schema.parts | dict.fromkeys(view.observation_names, schema.parts.get("obs"))
    columns: dict[str, list[Any]] = {name: [] for name in nests}  # some may have no fields
    for (name, number), array in drawn.outputs.items():
        lead = (len(array),) if batches is None else (batches, len(array) // batches)
        if number is None:
            array = array.reshape(lead + array.shape[1:])
        else:
            array = schema.fields[number].decode(array, lead + array.shape[1:-1])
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
