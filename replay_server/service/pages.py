"""Pages of a table's contents, for those who want all of it or a look at it."""

import dataclasses

import numpy as np

from replay_client.data.arrays import Array
from replay_client.data.steps import PackedSteps
from replay_client.data.unpacking import unpack
from replay_client.limits import MAX_REQUEST_RUNS, MIB
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.inserts import write_steps
from replay_client.wire.schemas import write_schema
from replay_client.wire.tensors import write_array
from replay_server.core.priorities import Priorities
from replay_server.core.state import TableState

_PAGE_BYTES = 2 * MIB


def read_page(state: TableState, request: pb.ReadRequest) -> pb.ReadResponse:
    table, inserted = state.table, state.inserted
    start = min(max(request.start, state.evicted), inserted)
    response = pb.ReadResponse(start=start, stop=start, inserted=inserted)
    if table is None:
        return response
    schema = table.schema
    response.schema.CopyFrom(write_schema(schema))
    most = min(max(_PAGE_BYTES // max(schema.row_bytes, 1), 1), MAX_REQUEST_RUNS)
    stop = min(start + most, inserted, request.stop if request.HasField("stop") else inserted)
    if stop <= start:
        return response

    packed = table.store.hand_out(table.store.read(start, stop))
    steps, columns = packed.steps, packed.steps.obs + packed.steps.rest
    for number, chunks in packed.chunks.items():
        [columns[number]] = unpack(chunks, schema.fields[number].row_bytes, [columns[number]])
    steps = dataclasses.replace(
        steps, obs=columns[: len(steps.obs)], rest=columns[len(steps.obs) :]
    )
    if table.masses is not None:
        masses = table.ring.read(table.masses, start, stop)
        steps.priorities = _priorities(
            state, masses if steps.stamps is None else masses[steps.stamps]
        )
    write_steps(response.steps, PackedSteps(steps, {}), schema)
    if steps.runs is not None:
        write_array(response.writers, steps.runs["writer"])
    response.stop = stop
    return response


def _priorities(state: TableState, masses: Array) -> Array:
    """Working back from a mass rounds. Most priorities were float32 or 0, and come out exact."""
    priorities = state.priorities.of_masses(masses)
    forward = Priorities(state.spec)  # not the table's own, which would note these as its highest
    singles = priorities.clip(max=np.finfo(np.float32).max).astype(np.float32).astype(np.float64)
    for guess in singles.clip(max=state.priorities.highest), np.zeros(1):
        priorities = np.where(forward.masses(guess) == masses, guess, priorities)
    return priorities
