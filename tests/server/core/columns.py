"""Between the twin's values and the columns that the core takes and gives."""

import numpy as np

from replay_common.arrays import as_rows
from replay_common.nests import infer, leaves, pruned, unflatten
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import ChunkedSteps, Insertion, Steps
from replay_common.variable_fields import BytesField, RaggedField, TextField
from replay_server.core.table import TableShard
from tests.server.core import twin

_VARIED_FIELDS = [
    TextField("obs['frame']['task']"),
    RaggedField("obs['frame']['tokens']", "int32", (2,)),
    RaggedField("obs['goal']", "int32", (2,)),
    twin.CAMERA,
    BytesField("extras"),
]


def table_spec(kind, capacity, **settings):
    return TableSpec("table", kind, capacity, 1, 0.5, 0.25, 0, 0, "auto", 1, **settings)


def table_shard(spec, schema):
    table = TableShard(spec, 0, 2**40, np.random.default_rng(0))
    table.keys.begin(0, 0, 12345)
    table.set_schema(schema)
    return table


def insert_steps(table, steps):
    table.insert(Insertion(0, 0, 0, []), steps, (), 0.0)


def values(obs_ids, step_ids, width):
    return {
        "obs": twin.observation(obs_ids, width),
        "action": twin.action(step_ids),
        "reward": twin.reward(step_ids),
        "extras": twin.extras(step_ids, width),
    }


def episode_schema(width):
    fields = {field.path: field for field in _VARIED_FIELDS if width == twin.VARIED}
    return Schema(
        {
            name: infer(value, name, special=lambda value, path, batched: fields.get(path))
            for name, value in values(1, 1, width).items()
        }
    )


def as_columns(schema, parts):
    """Each field's rows. `parts` have a leading axis."""
    return [
        as_rows(leaf if field.varies else field.conform(leaf, (len(leaf),)))
        for name, nest in schema.parts.items()
        for field, leaf in leaves(nest, parts[name])
    ]


def written_fields(schema, parts, ids, width):
    """What a learner sends to give these parts of some steps these ids."""
    columns = as_columns(schema, values(ids, ids, width))
    return {number: columns[number] for part in parts for number in schema.numbers[part]}


def packed_steps(table, parts, count, runs=None, priorities=None, stamps=None):
    """`parts` have a leading axis. Large fields are chunked across runs, as a client may."""
    schema, columns, packed = table.schema, as_columns(table.schema, parts), {}
    for number, field in enumerate(schema.fields):
        rows = columns[number]
        codec, lengths = table.spec.codec(field), np.array([len(rows)])
        if chunks := codec.pack(rows, lengths):
            columns[number], packed[number] = codec.receive(chunks, lengths, trusted=True)
    obs, rest = columns[: schema.obs_fields], columns[schema.obs_fields :]
    return ChunkedSteps(Steps(count, obs, rest, runs, priorities, stamps), packed)


def nested(drawn):
    drawn.unpack()
    schema, data = drawn.schema, {}
    for name in {name for name, _ in drawn.outputs}:
        if name.startswith("mask."):
            data.setdefault("mask", {})[name.removeprefix("mask.")] = drawn.outputs[name, None]
        elif (name, None) in drawn.outputs:
            data[name] = drawn.outputs[name, None]
        else:
            part = "obs" if name in ("next_obs", "goal") else name
            sent = {n: drawn.outputs.get((name, n)) for n in schema.numbers[part]}
            nest = pruned(schema.parts[part], (rows is not None for rows in sent.values()))
            arrays = (_decoded(schema.fields[n], r) for n, r in sent.items() if r is not None)
            data[name] = unflatten(nest, arrays)
    return data


def _decoded(field, rows):
    return rows[..., 0] if field.varies else field.decode(rows, rows.shape[:-1])
