"""One shard's part of a batch: the one form in which data moves from a table to a learner."""

from dataclasses import dataclass

from replay_common.arrays import Array
from replay_common.chunks import Chunks
from replay_common.schema import Schema
from replay_common.unpacking import unpack

# The key in a batch's data, and the number of the schema's field, unless the view computed it.
Label = tuple[str, int | None]
Outputs = dict[Label, Array]


@dataclass
class Drawn:
    schema: Schema
    # A field's outputs end in an axis of bytes. Those of a field in `chunks` are row numbers.
    outputs: Outputs
    chunks: dict[int, Chunks]
    keys: Array
    probabilities: Array

    def unpack(self) -> None:
        """Replaces row numbers by the rows."""
        for number, chunks in self.chunks.items():
            labels = [label for label in self.outputs if label[1] == number]
            wanted = [self.outputs[label] for label in labels]
            rows = unpack(chunks, self.schema.fields[number].row_bytes, wanted)
            self.outputs.update(zip(labels, rows, strict=True))
        self.chunks = {}
