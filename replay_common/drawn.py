"""One shard's part of a batch: the one form in which data moves from a table to a learner."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from replay_common.arrays import Array
from replay_common.chunks import Chunks
from replay_common.schema import Schema

# The key in a batch's data, and the number of the schema's field, unless the view computed it.
Label = tuple[str, int | None]
Outputs = dict[Label, Array]
Values = dict[Label, Any]  # the outputs as users get them, before they are nested


@dataclass
class Drawn:
    schema: Schema
    # A field's outputs end in an axis of bytes. Those of a field in `chunks` are row numbers.
    outputs: Outputs
    chunks: dict[int, Chunks]
    keys: Array
    probabilities: Array

    def unpack(self, numbers: Iterable[int] | None = None) -> None:
        """Replaces row numbers by the rows, in these fields or in all."""
        for number in list(self.chunks if numbers is None else numbers):
            chunks = self.chunks.pop(number)
            if labels := [label for label in self.outputs if label[1] == number]:
                wanted = [self.outputs[label] for label in labels]
                rows = self.schema.fields[number].unpack(chunks, wanted)
                self.outputs.update(zip(labels, rows, strict=True))

    def chunk_bytes(self, numbers: Iterable[int]) -> int:
        return sum(int(self.chunks[n].sizes.sum()) for n in numbers if n in self.chunks)

    def decoded_bytes(self) -> int:
        """What the fields will take beyond their `row_bytes`. Call this before `unpack`."""
        if not self.schema.varying:
            return 0
        return sum(
            self.schema.fields[number].decoded_bytes(self.chunks[number], wanted)
            for (_, number), wanted in self.outputs.items()
            if number in self.chunks
        )
