"""TorchRL's replay buffer over a LazyMemmapStorage, in one process."""

import collections
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer

from benchmarks.disk.contender import BATCH, Contender, Items, obey


class TorchRL(Contender):
    def __init__(self, folder: str, capacity: int) -> None:
        super().__init__(folder, capacity)
        self._storage = LazyMemmapStorage(capacity, scratch_dir=folder)
        self._buffer = ReplayBuffer(storage=self._storage, batch_size=BATCH)

    def insert(self, batch: Items) -> None:
        tensors = {name: torch.from_numpy(column) for name, column in batch.items()}
        self._buffer.extend(TensorDict(tensors, batch_size=[len(batch["number"])]))

    def flush(self) -> None:
        os.sync()  # or its draws would be timed while its writes are still on their way

    def batches(self, prefetch: int) -> Iterator[Items]:
        """The buffer's own `prefetch` reads under a lock. These threads read side by side."""
        while not prefetch:
            yield self._buffer.sample().numpy()
        with ThreadPoolExecutor(prefetch) as threads:
            ahead = collections.deque(threads.submit(self._read) for _ in range(prefetch))
            while True:
                yield ahead.popleft().result()
                ahead.append(threads.submit(self._read))

    def _read(self) -> Items:
        batch: Items = self._storage.get(torch.randint(len(self._storage), (BATCH,))).numpy()
        return batch


if __name__ == "__main__":
    obey(TorchRL)
