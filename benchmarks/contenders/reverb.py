"""Reverb, with its server in a process of its own.

A step is (obs, action, reward, terminated). An item holds one run of observations, of which `obs`
and `next_obs` are views, so no frame travels twice.
"""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
from reverb import structured_writer

from benchmarks.contenders import Contender, Draw, Setting
from benchmarks.tapes import Array, Tape
from benchmarks.workloads import SEQUENCE_LENGTH, SEQUENCE_PERIOD, Workload

TABLE = "bench"
PORT = 7000  # free, since the network namespace is new
ADDRESS = f"127.0.0.1:{PORT}"
FIELDS = ("obs", "action", "reward", "terminated")

WRITING = [{"flush_every": steps} for steps in (40, 250, 1_000)]
DRAWING = [
    {"iterators": 1, "workers": 2, "batches_in_flight": 2},
    {"iterators": 1, "workers": 2, "batches_in_flight": 8},
    {"iterators": 2, "workers": 1, "batches_in_flight": 1},
    {"iterators": 2, "workers": 1, "batches_in_flight": 4},
]


class Reverb(Contender):
    version = version("dm-reverb")
    sequence_frames = SEQUENCE_LENGTH  # one more would make it unpack a third chunk

    def __init__(self, workload: Workload, tape: Tape, capacity: int) -> None:
        super().__init__(workload, tape, capacity)
        self.settings = WRITING if workload.writes else DRAWING
        self._frames = SEQUENCE_LENGTH if workload.sequences else workload.frame_stack + 1
        server = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(workload.prioritized, capacity), daemon=True
        )
        server.start()
        self.resources.callback(server.kill)
        self._client = reverb.Client(ADDRESS)
        self._client.server_info(timeout=120)
        self._writer: Any = None
        self._episodes = list(self._appends())

    def fill(self) -> None:
        # This writer is the slower one, but only it lets us choose the chunks.
        chunk = self._chunk_length()
        kept = max(chunk, self._frames)
        with self._client.trajectory_writer(kept) as writer:
            for column in range(len(FIELDS)):
                writer.configure((column,), num_keep_alive_refs=kept, max_chunk_length=chunk)
            episodes, written = itertools.cycle(self._episodes), 0
            while written < self.capacity:
                length, rows = next(episodes)
                # The last row only carries the last observation, which sequences go without.
                for count, row in enumerate(rows[:length] if self.workload.sequences else rows, 1):
                    writer.append(row)
                    due = not self.workload.sequences or count % SEQUENCE_PERIOD == 0
                    if due and count >= self._frames:
                        writer.create_item(TABLE, 1.0, self._item(writer.history))
                writer.end_episode()
                written += length

    def writer(self, setting: Setting) -> Callable[[], int]:
        """Writes step by step in either workload, since Reverb has no batch insert."""
        pattern = self._item(structured_writer.create_reference_step(FIELDS))
        config = structured_writer.create_config(pattern, TABLE)
        writer = self._writer = self._client.structured_writer([config])
        episodes, every = itertools.cycle(self._episodes), setting["flush_every"]

        def write_episode() -> int:
            length, rows = next(episodes)
            for start in range(0, len(rows), every):
                for row in rows[start : start + every]:
                    writer.append(row)
                writer.flush(every)
            writer.end_episode()
            return length

        return write_episode

    def draws(self, setting: Setting) -> Iterator[Draw]:
        setting, size = DRAWING[0] | setting, self.workload.batch_size
        time_axis = [SEQUENCE_LENGTH] if self.workload.sequences else []
        columns = [getattr(self.tape, name) for name in FIELDS]
        axes = [[self._frames], time_axis, time_axis, time_axis]

        def batches(_: object) -> Any:
            return reverb.TrajectoryDataset(
                ADDRESS,
                TABLE,
                dtypes=tuple(tf.as_dtype(column.dtype) for column in columns),
                shapes=tuple(
                    tf.TensorShape([*axis, *column.shape[1:]])
                    for axis, column in zip(axes, columns, strict=True)
                ),
                max_in_flight_samples_per_worker=setting["batches_in_flight"] * size,
                num_workers_per_iterator=setting["workers"],
            ).batch(size, drop_remainder=True)

        count = setting["iterators"]
        dataset = tf.data.Dataset.range(count).interleave(
            batches, cycle_length=count, num_parallel_calls=count, deterministic=False
        )
        for sample in dataset.prefetch(2):
            # A memoryview shares the tensor's bytes, where `.numpy()` would copy them.
            data = {
                name: np.asarray(memoryview(tensor))
                for name, tensor in zip(FIELDS, sample.data, strict=True)
            }
            if not self.workload.sequences:
                frames = data["obs"]
                if self.workload.frame_stack > 1:
                    data |= {"obs": frames[:, :-1], "next_obs": frames[:, 1:]}
                else:
                    data |= {"obs": frames[:, 0], "next_obs": frames[:, 1]}
            yield data, sample.info.key.numpy()

    def update(self, keys: Array, priorities: Array) -> None:
        updates = dict(zip(keys.tolist(), priorities.tolist(), strict=True))
        self._client.mutate_priorities(TABLE, updates)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def inserted(self) -> int:
        return int(self._client.server_info()[TABLE].rate_limiter_info.insert_stats.completed)

    def _chunk_length(self) -> int:
        """The best of those measured: a draw moves whole chunks, and long ones take less room."""
        if self.workload.sequences or self.workload.job == "memory":
            return 40
        return 4 if self.workload.tape == "atari" else 8

    def _item(self, history: Any) -> tuple[Any, ...]:
        obs, *rest = history
        steps = slice(-SEQUENCE_LENGTH, None) if self.workload.sequences else -2
        return obs[-self._frames :], *(column[steps] for column in rest)

    def _appends(self) -> Iterator[tuple[int, list[tuple[Any, ...]]]]:
        """Each episode's length and rows, with the first row repeated to fill the first stack."""
        padding = 0 if self.workload.sequences else self.workload.frame_stack - 1
        for episode in self.tape.episodes(len(self.tape)):
            rows = list(zip(*(episode[name] for name in FIELDS), strict=False))
            yield len(rows), [*rows[:1] * padding, *rows, (episode["obs"][-1], *rows[-1][1:])]


def _serve(prioritized: bool, capacity: int) -> None:
    selectors = reverb.selectors
    sampler = selectors.Prioritized(0.6) if prioritized else selectors.Uniform()
    limiter = reverb.rate_limiters.MinSize(1)
    server = reverb.Server(
        [reverb.Table(TABLE, sampler, selectors.Fifo(), capacity, limiter)], PORT
    )
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    server.stop()
