"""`reverb.Table.queue`. A whole unroll is one of its steps, which saves 19 appends in 20."""

import multiprocessing
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
from reverb import structured_writer

from benchmarks.contenders import Setting
from benchmarks.contenders.reverb import ADDRESS, PORT
from benchmarks.queues.cargo import Cargo
from benchmarks.queues.carrier import Carrier
from benchmarks.tapes import Columns

IN_FLIGHT = (32, 512)  # each has a table, since a reader keeps asking for more


class Queue(Carrier):
    label = f"Reverb {version('dm-reverb')}"
    settings = tuple({"takes": takes, "in_flight": n} for takes in (1, 4, 16) for n in IN_FLIGHT)

    def __init__(self, cargo: Cargo, resources: ExitStack) -> None:
        server = multiprocessing.get_context("spawn").Process(target=_serve, daemon=True)
        server.start()
        resources.callback(server.kill)
        self._cargo, self._client = cargo, reverb.Client(ADDRESS)
        self._client.server_info(timeout=120)
        self._ends = {count: (self._writer(count), self._reader(count)) for count in IN_FLIGHT}
        resources.callback(self._ends.clear)  # while there is a server to say goodbye to

    def carry(self, groups: list[Columns], setting: Setting) -> Iterator[Columns]:
        writer, reader = self._ends[setting["in_flight"]]
        for group in groups:
            writer.append(tuple(group.values()))
        for _ in range(setting["takes"]):
            # A memoryview shares the tensor's bytes, where `.numpy()` would copy them.
            tensors = zip(self._cargo.fields, next(reader).data, strict=True)
            yield {name: np.asarray(memoryview(tensor)) for name, tensor in tensors}

    def held(self) -> int:
        return sum(table.current_size for table in self._client.server_info().values())

    def _writer(self, in_flight: int) -> Any:
        step = structured_writer.create_reference_step(tuple(self._cargo.fields))
        config = structured_writer.create_config(tuple(each[-1] for each in step), str(in_flight))
        return self._client.structured_writer([config])

    def _reader(self, in_flight: int) -> Any:
        dtypes, shapes = zip(*self._cargo.fields.values(), strict=True)
        dataset = reverb.TrajectoryDataset(
            ADDRESS,
            str(in_flight),
            dtypes=tuple(map(tf.as_dtype, dtypes)),
            shapes=tuple(map(tf.TensorShape, shapes)),
            max_in_flight_samples_per_worker=in_flight,
            num_workers_per_iterator=1,  # more would lose the order
        )
        return iter(dataset.batch(self._cargo.take, drop_remainder=True).prefetch(2))


def _serve() -> None:
    server = reverb.Server([reverb.Table.queue(str(count), 10_000) for count in IN_FLIGHT], PORT)
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    server.stop()
