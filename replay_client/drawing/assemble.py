"""Turns the shards' parts into batches, nested as the data went in."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_client.batch import Anneal, Batch, MixedBatch
from replay_common.arrays import Array, picked
from replay_common.chunks import Chunks
from replay_common.drawn import Drawn, Values
from replay_common.nests import Branch, unflatten
from replay_common.recycling import recycled
from replay_common.views.choice import Choice, only

_LARGE_ROW = 1024  # bytes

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

    data: Any
    complete: Callable[[Any], Any] | None  # makes the data, if that is not as users get it yet
    keys: Array
    probabilities: Array
    log_weights: Array | None  # for a beta of 1; None if all weights are 1
    tables: Array | None

    def finish(self, beta: float | Anneal) -> Batch:
        data = self.complete(self.data) if self.complete else self.data
        exponent = beta._advance() if isinstance(beta, Anneal) else beta
        if self.log_weights is None:
            weights = np.ones(len(self.keys), np.float32)
        else:
            weights = np.exp(self.log_weights * exponent).astype(np.float32)
        parts = data, self.keys, self.probabilities, weights
        return Batch(*parts) if self.tables is None else MixedBatch(*parts, self.tables)


def assemble(fetched: Round, complete: Complete | None, mix: Mix | None = None) -> list[Unfinished]:
    """The results share no memory."""
    parts, order, choice, batches = fetched
    if choice.view.length_varies:  # so only the view can put the draws in order
        drawn = _merged(parts, None)
    else:
        drawn, order = _merged(parts, order), None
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
    data = _apart(decoded) if complete else _nested(decoded, choice, batches)
    last = complete and functools.partial(_completed, complete, choice)
    return list(map(Unfinished, data, [last] * batches, keys, probabilities, log_weights, tables))


def only_draw(drawn: Drawn, choice: Choice) -> Any:
    """Its data, without a batch axis."""
    values, fields = _decoded(drawn, 1), drawn.schema.fields
    for (name, number), [batch] in values.items():
        value = batch[0, ...].copy() if number is None else fields[number].only(batch)
        values[name, number] = [value]
    return _nested(values, choice, 1)[0]


def _completed(complete: Complete, choice: Choice, values: Values) -> Any:
    return _nested({label: [each] for label, each in complete(values, choice).items()}, choice, 1)[
        0
    ]


def _nested(values: Values, choice: Choice, batches: int) -> list[Any]:
    """The data of each batch, from values with a first axis for the batches."""
    data: dict[str, Any] = {}  # Programs rely on the order of its keys.
    for name, nest in choice.nests.items():
        leaves = [values[label] for label in choice.leaves[name]]
        if isinstance(nest, Branch):
            data[name] = [unflatten(nest, (each[n] for each in leaves)) for n in range(batches)]
        else:
            [data[name]] = leaves
    keyed: dict[str, dict[str, Any]] = {}  # computed outputs with names such as "mask.action"
    for name in [name for name, number in values if number is None]:
        outer, dot, inner = name.partition(".")
        if dot:
            keyed.setdefault(outer, {})[inner] = values[name, None]
        else:
            data[name] = values[name, None]
    data |= {name: _apart(each) for name, each in keyed.items()}
    return _apart(data) if choice.schema.episodic else list(data["item"])


def _apart(values: dict[Any, Any]) -> list[dict[Any, Any]]:
    """A dict for each batch. Indexing is quicker than iterating over an array."""
    count = len(next(iter(values.values())))
    return [{key: each[n] for key, each in values.items()} for n in range(count)]


def _least(probabilities: Array, mix: Mix | None) -> Array:
    """The least probability in each row's batch, among the rows of its own table."""
    if mix is None:
        least: Array = np.minimum.reduce(probabilities, 1, keepdims=True)
        return least
    least = probabilities
    for number in range(len(mix.names)):
        is_own = mix.sources == number
        lowest = np.minimum.reduce(np.where(is_own, probabilities, np.inf), 1, keepdims=True)
        least = np.where(is_own, lowest, least)
    return least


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


def _merged(parts: list[Drawn], order: Array | None) -> Drawn:
    first = parts[0]
    if len(parts) == 1 and order is None:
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
        {
            label: _in_order([part.outputs[label] for part in parts], order)
            for label in first.outputs
        },
        chunks,
        _in_order([part.keys for part in parts], order),
        _in_order([part.probabilities for part in parts], order),
    )


def _in_order(arrays: list[Array], order: Array | None) -> Array:
    """`order` is a permutation of their rows, end to end. Large rows are copied only once."""
    first = arrays[0]
    if order is None or first.dtype != np.uint8 or first[:1].nbytes < _LARGE_ROW:
        return picked(np.concatenate(arrays), order)
    result, places = recycled((len(order), *first.shape[1:])), order.argsort()
    for array in arrays:
        result[places[: len(array)]], places = array, places[len(array) :]
    return result
