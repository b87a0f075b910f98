"""Turns the shards' parts into batches, nested as the data went in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_client.batch import Anneal, Batch, MixedBatch
from replay_common.arrays import Array, picked
from replay_common.chunks import Chunks
from replay_common.drawn import Drawn, Values
from replay_common.nests import unflatten
from replay_common.views.choice import Choice, only

Complete = Callable[[Values, Choice], Values]  # a view's `Completion`, with its source of chance


class Round(NamedTuple):
    """What shards drew for one or more batches."""

    parts: list[Drawn]
    order: Array | None  # picks the draws from the parts end to end; None for all as they stand
    choice: Choice
    batches: int


class Mix(NamedTuple):
    names: Array  # of the tables
    sources: Array  # [batches, rows]: the number of each row's table


class Unfinished(NamedTuple):
    """A batch without what is done in the user's thread: so an `Anneal` counts only the batches
    that the user gets, and the user's own functions need not be safe for threads.
    """

    values: Values
    choice: Choice
    complete: Complete | None
    keys: Array
    probabilities: Array
    log_weights: Array | None  # for a beta of 1; None if all weights are 1
    tables: Array | None

    def finish(self, beta: float | Anneal) -> Batch:
        values = self.complete(self.values, self.choice) if self.complete else self.values
        exponent = beta._advance() if isinstance(beta, Anneal) else beta
        if self.log_weights is None:
            weights = np.ones(len(self.keys), np.float32)
        else:
            weights = np.exp(self.log_weights * exponent).astype(np.float32)
        parts = nested(values, self.choice), self.keys, self.probabilities, weights
        return Batch(*parts) if self.tables is None else MixedBatch(*parts, self.tables)


def assemble(fetched: Round, complete: Complete | None, mix: Mix | None = None) -> list[Unfinished]:
    """The results share no memory."""
    parts, order, choice, batches = fetched
    drawn = _concatenate(parts)
    choice.view.check_batch(drawn, choice.step)
    drawn.outputs = choice.view.arrange(drawn.outputs, order)
    if complete is None:  # a completion may need more than the user asked for
        drawn.outputs = only(drawn.outputs, choice.labels)
    keys = picked(drawn.keys, order).reshape(batches, -1)
    probabilities = picked(drawn.probabilities, order).reshape(batches, -1)
    ratios = _least(probabilities, mix) / probabilities
    log_weights = [None] * batches if ratios.min() == 1 else np.log(ratios)
    tables = [None] * batches if mix is None else mix.names.take(mix.sources)
    decoded = _decoded(drawn, batches)
    values = [dict(zip(decoded, each, strict=True)) for each in zip(*decoded.values(), strict=True)]
    rest = zip(keys, probabilities, log_weights, tables, strict=True)
    return [Unfinished(v, choice, complete, *each) for v, each in zip(values, rest, strict=True)]


def only_draw(drawn: Drawn, choice: Choice) -> Any:
    """Its data, without a batch axis."""
    values, fields = _decoded(drawn, 1), drawn.schema.fields
    for (name, number), [batch] in values.items():
        values[name, number] = (
            batch[0, ...].copy() if number is None else fields[number].only(batch)
        )
    return nested(values, choice)


def nested(values: Values, choice: Choice) -> Any:
    data: dict[str, Any] = {}
    for name in dict.fromkeys([*choice.fieldless, *(name for name, _ in values)]):
        if name in choice.nests:
            data[name] = unflatten(choice.nests[name], map(values.__getitem__, choice.leaves[name]))
        elif "." in name:  # a computed output with a key of its own, such as "mask.action"
            outer, _, inner = name.partition(".")
            data.setdefault(outer, {})[inner] = values[name, None]
        else:
            data[name] = values[name, None]
    return data if choice.schema.episodic else data["item"]


def _least(probabilities: Array, mix: Mix | None) -> Array:
    """The least probability in each row's batch, among the rows of its own table."""
    if mix is None:
        least: Array = np.minimum.reduce(probabilities, 1, keepdims=True)
        return least
    each = [np.where(mix.sources == n, probabilities, np.inf).min(1) for n in range(len(mix.names))]
    return np.take_along_axis(np.transpose(each), mix.sources, 1)


def _decoded(drawn: Drawn, batches: int) -> Values:
    """With a first axis for the batches."""
    drawn.unpack()
    outputs, decoded = drawn.outputs, dict.fromkeys(drawn.outputs)
    for (name, number), rows in outputs.items():
        lead = (batches, len(rows) // batches)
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
    chunked = set(first.chunks).intersection(*(part.chunks for part in parts))
    for part in parts:  # one table of a mixture may compress what another doesn't
        part.unpack(part.chunks.keys() - chunked)
    chunks = {}
    for number in chunked:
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
