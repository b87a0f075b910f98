"""A table's settings, as its shards tell them to clients."""

import difflib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from replay_common import limits
from replay_common.chunks import MIN_ROW_BYTES
from replay_common.codecs import Codec, codec_for
from replay_common.errors import InvalidInputError
from replay_common.field_types import FieldTypes
from replay_common.fields import Field
from replay_common.kinds import TRAITS, Traits
from replay_common.paths import check_paths, dotted, is_named
from replay_common.priorities import max_priority
from replay_common.ratio import Ratio
from replay_common.schema import Schema

T = TypeVar("T")

_FILED_CELL_BYTES = 8


@dataclass(frozen=True)
class TableSpec:
    name: str
    kind: str
    capacity: int
    min_size: int
    alpha: float
    epsilon: float
    samples_per_insert: float  # 0 if the table holds no ratio
    tolerance: float
    compression: str
    shards: int
    ragged: tuple[str, ...] = ()
    jpeg: tuple[str, ...] = ()
    jpeg_quality: int = 0  # 0 without `jpeg`
    mutable: tuple[str, ...] = ()
    id: int = 0  # on a shard: it tells the table from others that have had its name
    storage: str = "memory"  # on a shard too, as is the next
    max_file_bytes: int = 0  # a disk table's share of max_bytes, or 0 for no limit
    # Only a queue has the rest.
    stages: tuple[str, ...] = ()
    max_started: int = 0  # 0 for no limit
    lease: float = 0
    order: str = ""

    @functools.cached_property
    def traits(self) -> Traits:
        if self.kind not in TRAITS:
            raise InvalidInputError(
                f"table {self.name!r} is of the kind {self.kind!r}: upgrade this client to use it"
            )
        return TRAITS[self.kind]

    @functools.cached_property
    def ratio(self) -> Ratio:
        return Ratio(self.samples_per_insert, self.tolerance, self.min_size)

    @functools.cached_property
    def max_priority(self) -> float:
        return max_priority(self.alpha)

    @functools.cached_property
    def field_types(self) -> FieldTypes:
        return FieldTypes(self.ragged, self.jpeg, self.jpeg_quality)

    @functools.cached_property
    def holders(self) -> range:
        """The shards that hold the table. A queue's depends on its name alone, so it stays put."""
        home = sum(self.name.encode()) % self.shards
        return range(home, home + 1) if self.stages else range(self.shards)

    def share(self, shard: int, steps: int = 0) -> int:
        """A shard's part of the capacity, or of so many steps."""
        if shard not in self.holders:
            return 0
        each, extra = divmod(steps or self.capacity, len(self.holders))
        return each + (shard < extra)

    def stage_number(self, name: object) -> int:
        """None names the only stage."""
        if name is None and len(self.stages) == 1:
            return 0
        if not isinstance(name, str) or name not in self.stages:
            fault = "needs a stage" if name is None else f"has no stage {repr(name)[:300]}"
            raise InvalidInputError(
                f"queue {self.name!r} {fault}: give stage= one of {list(self.stages)}"
            )
        return self.stages.index(name)

    def stage_title(self, stage: int) -> str:
        """For messages."""
        queue = f"queue {self.name!r}"
        return queue if len(self.stages) == 1 else f"stage {self.stages[stage]!r} of {queue}"

    def codec(self, field: Field) -> Codec:
        return codec_for(field, self.compression)

    def is_mutable(self, field: Field) -> bool:
        return bool(self.mutable) and is_named(dotted(field.path), self.mutable)

    def is_filed(self, field: Field) -> bool:
        """Whether a shard keeps it in files alone. It has to add up rewards, and to write back."""
        is_large = field.varies or (field.row_bytes >= MIN_ROW_BYTES and not field.is_reward)
        return self.storage == "disk" and is_large and not self.is_mutable(field)

    def least_memory(self, field: Field) -> float:
        """The bytes that a row can be expected to take on a shard."""
        if self.is_filed(field):
            return _FILED_CELL_BYTES
        return field.row_bytes if self.is_mutable(field) else self.codec(field).least_bytes

    def check_mutable(self, field: Field) -> None:
        if not self.is_mutable(field):
            raise InvalidInputError(
                f"{field.path} can't be written back, since table {self.name!r} has "
                f"mutable={list(self.mutable)}: add {dotted(field.path)!r} to that"
            )

    def check_schema(self, schema: Schema) -> None:
        if self.mutable:
            names = [dotted(field.path) for field in schema.fields]
            check_paths(f"table {self.name!r}: mutable", self.mutable, names)
        for field in schema.fields:
            if field.varies and self.is_mutable(field):
                raise InvalidInputError(
                    f"table {self.name!r} has mutable={list(self.mutable)}, which names {field}, "
                    f"but only fields of a fixed size can be written back"
                )
        if len(self.stages) < 2:  # or a path may be meant for another stage
            self.field_types.check_paths(self.name, schema.fields)
        self.field_types.check(self.name, schema)
        if self.traits.whole_episodes and not schema.episodic:
            raise InvalidInputError(
                f"table {self.name!r} is {self.kind} and takes no plain items: "
                f"use actor.writer or actor.insert_episode"
            )

    def wrong_kind(self) -> InvalidInputError:
        """For a call that is for queues alone, or for all other tables."""
        if self.traits.queue:
            return InvalidInputError(
                f"table {self.name!r} is a queue, which has no episodes and is not drawn from: "
                f"write with insert, insert_batch or insert_group, and read with take or leases"
            )
        return InvalidInputError(
            f"table {self.name!r} is {self.kind}, not a queue: write with insert, insert_batch or "
            f"a writer, and read with sample or batches"
        )

    def no_next_stage(self) -> InvalidInputError:
        return InvalidInputError(
            f"an ack at {self.stage_title(len(self.stages) - 1)} finishes its groups, so it takes "
            f"no data: nothing would keep it. Add a later stage, or insert it into another table"
        )

    def too_long(self, length: int, room: str) -> InvalidInputError:
        return InvalidInputError(
            f"an episode of {length:,} steps or more is too large for {self.kind} table "
            f"{self.name!r}, where each shard has {room}"
        )


def table_named(name: object, tables: Mapping[str, T]) -> T:
    if isinstance(name, str) and name in tables:
        return tables[name]
    shown = repr(name)[: limits.MAX_NAME_LENGTH]
    known = ", ".join(map(repr, tables))[:2000] or "none"
    nearest = difflib.get_close_matches(shown.strip("'"), tables, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InvalidInputError(f"there is no table {shown}; the server has {known}.{hint}")
