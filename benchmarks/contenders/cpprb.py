"""cpprb, inside the client's process.

For speed it stores every transition whole, which measured faster than `next_of` and
`stack_compress`. For memory it uses both.
"""

import itertools
from collections.abc import Callable, Iterator
from importlib.metadata import version

import cpprb
import numpy as np

from benchmarks.contenders import Contender, Draw, Setting
from benchmarks.tapes import Array, Columns, Tape
from benchmarks.workloads import INSERT_BATCH, Workload


class Cpprb(Contender):
    version = version("cpprb")

    def __init__(self, workload: Workload, tape: Tape, capacity: int) -> None:
        super().__init__(workload, tape, capacity)
        self._compact, self._stacked = workload.job == "memory", workload.frame_stack > 1
        self._laps = self._position = 0
        fields = {
            name: {"shape": column.shape[1:] or 1, "dtype": column.dtype}
            for name, column in self._rows(np.arange(1)).items()
        }
        options = {}
        if self._compact:
            options = {"next_of": "obs", "stack_compress": "obs" if self._stacked else None}
            del fields["next_obs"]
        kind = cpprb.PrioritizedReplayBuffer if workload.prioritized else cpprb.ReplayBuffer
        self._buffer = kind(capacity, fields, **options)

    def fill(self) -> None:
        for episode in self.tape.episodes(self.capacity):
            self._buffer.add(**self._rows(episode["reward"].astype(np.int64)))
            self._buffer.on_episode_end()

    def writer(self, setting: Setting) -> Callable[[], int]:
        if self.workload.job == "write_batches":
            calls = [[batch] for batch in self.tape.batches(INSERT_BATCH)]
        else:
            calls = []
            for episode in self.tape.episodes(len(self.tape)):
                rows = self._rows(episode["reward"].astype(np.int64))
                steps = zip(*rows.values(), strict=True)
                calls.append([dict(zip(rows, step, strict=True)) for step in steps])
        groups = itertools.cycle(calls)
        steps_per_call = INSERT_BATCH if self.workload.job == "write_batches" else 1

        def write() -> int:
            group = next(groups)
            for call in group:
                self._buffer.add(**call)
            # It keeps no count of its own, only a position in its ring.
            before, self._position = self._position, self._buffer.get_next_index()
            self._laps += self._position < before
            return len(group) * steps_per_call

        return write

    def draws(self, setting: Setting) -> Iterator[Draw]:
        while True:
            data = self._buffer.sample(self.workload.batch_size)
            data["reward"], data["terminated"] = data["reward"][:, 0], data["terminated"][:, 0]
            if self._stacked:
                data["action"] = data["action"][:, 0]
                if self._compact:
                    data |= {name: np.moveaxis(data[name], -1, 1) for name in ("obs", "next_obs")}
                else:
                    data |= {"obs": data["frames"][:, :-1], "next_obs": data["frames"][:, 1:]}
            yield data, data.get("indexes")

    def update(self, keys: Array, priorities: Array) -> None:
        self._buffer.update_priorities(keys, priorities)

    def flush(self) -> None:
        """Its calls finish before they return."""

    def inserted(self) -> int:
        return self._laps * self.capacity + self._position

    def _rows(self, steps: Array) -> Columns:
        rows = self.tape.transitions(steps, self.workload.frame_stack)
        if self._stacked and self._compact:
            rows |= {name: np.moveaxis(rows[name], 1, -1) for name in ("obs", "next_obs")}
        elif self._stacked:
            rows["frames"] = np.concatenate([rows.pop("obs"), rows.pop("next_obs")[:, -1:]], 1)
        return rows
