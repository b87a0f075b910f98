"""Settings: a table's, and all that one shard process is told."""

import difflib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

from replay_common import limits
from replay_common.errors import InvalidInputError
from replay_common.kinds import TRAITS, Kind
from replay_common.settings import TableSpec
from replay_common.tls import TLS

Fsync = Literal["second", "always", "never"]

_KIND: Kind = "uniform"
_CAPACITY = 1_000_000


@dataclass(frozen=True)
class Flag:
    """Makes an argument of `Server` a flag, a variable and a config key of `serve` too."""

    metavar: str | None
    help: str


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _not_a_set(value: Any) -> Any:
    if isinstance(value, Set):
        raise ValueError("should be a list, since a set has no order")
    return value


_Number = BeforeValidator(_not_bool)
_Paths = Annotated[tuple[str, ...], Field(max_length=limits.MAX_FIELDS)]
_Name = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
_Stages = Annotated[
    tuple[_Name, ...],
    Field(min_length=1, max_length=limits.MAX_STAGES),
    BeforeValidator(_not_a_set),
]
_QUEUE_SETTINGS = ("stages", "max_started", "lease", "order")
_DRAW_SETTINGS = ("min_size", "samples_per_insert", "alpha", "epsilon", "mutable", "storage")
# The settings that can change while a table is served.
ALTERABLE = (
    *("kind", "capacity", "max_bytes", "min_size", "alpha", "epsilon"),
    *("samples_per_insert", "tolerance", "max_started", "lease"),
)
_ONLY_STAGE = "default"  # its name, in a queue that names none


class Table(BaseModel):
    """A table. `capacity`, `min_size` and `max_bytes` are over all shards, in equal shares.

    A queue lives whole on one shard.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: _Name
    kind: Kind = _KIND
    capacity: Annotated[int, Field(ge=1, le=2**53), _Number] = _CAPACITY
    max_bytes: Annotated[ByteSize | None, _Number] = None
    min_size: Annotated[int, Field(ge=0), _Number] = 1
    alpha: Annotated[float, Field(ge=0, le=10), _Number] = 0.6
    epsilon: Annotated[float, Field(ge=0, le=1e9), _Number] = 0.001
    samples_per_insert: Annotated[float | None, Field(gt=0, le=1e12), _Number] = None
    tolerance: Annotated[float | None, Field(ge=0, le=1e18), _Number] = None
    compression: Literal["auto", "none"] = "auto"
    storage: Literal["memory", "disk"] = "memory"
    ragged: _Paths = ()
    jpeg: _Paths = ()
    jpeg_quality: Annotated[int, Field(ge=1, le=100), _Number] = 90
    mutable: _Paths = ()
    stages: _Stages | None = None
    max_started: Annotated[int | None, Field(ge=1, le=2**53), _Number] = None
    lease: Annotated[float, Field(ge=0.1, le=1e9), _Number] = 30
    order: Literal["fifo", "lifo", "priority"] = "fifo"

    def __init__(
        self, /, name: str, kind: Kind = _KIND, capacity: int = _CAPACITY, **options: Any
    ) -> None:
        try:
            super().__init__(name=name, kind=kind, capacity=capacity, **options)
        except pydantic.ValidationError as error:
            known = [key for key in Table.model_fields if key != "name"]
            raise InvalidInputError(f"table {name!r}: {explain(error, known)}") from None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release lacks the later options."""
        defaults = {name: field.default for name, field in Table.model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    @property
    def max_memory(self) -> int | None:
        """A disk table's `max_bytes` is for its files, so it shares the shard's memory."""
        return None if self.storage == "disk" else self.max_bytes

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.min_size > self.capacity:
            raise ValueError(
                f"min_size {self.min_size:,} is above capacity {self.capacity:,}, "
                f"so nothing could ever be drawn"
            )
        if self.tolerance is not None and self.samples_per_insert is None:
            raise ValueError("tolerance has no meaning without samples_per_insert")
        if self.max_bytes is not None and self.max_bytes < 1:
            raise ValueError("max_bytes must be at least 1")
        is_queue = TRAITS[self.kind].queue
        for name in _DRAW_SETTINGS if is_queue else _QUEUE_SETTINGS:
            if getattr(self, name) != Table.model_fields[name].default:
                fault = "has no meaning for a queue" if is_queue else "needs kind='queue'"
                raise ValueError(f"{name} {fault}")
        if self.stages and len(set(self.stages)) < len(self.stages):
            raise ValueError(f"two stages have the same name in {list(self.stages)}")
        return self


def changed(table: Table, settings: Mapping[str, Any]) -> Table:
    return Table(**dict(table) | dict(settings))


def check_table(table: Table, shards: int) -> None:
    """Refuses a table that this cluster can't hold."""
    if table.capacity < len(spec_of(table, shards).holders):
        raise InvalidInputError(
            f"table {table.name!r}: capacity {table.capacity} is below the {shards} shards, "
            f"each of which holds an equal share"
        )


def spec_of(table: Table, shards: int, id: int = 0) -> TableSpec:
    ratio = table.samples_per_insert or 0.0
    # The default is enough for a few batches and a few hundred inserts, so that neither side
    # waits on each call.
    tolerance = max(4096.0, 256 * ratio) if table.tolerance is None else table.tolerance
    settings = table.model_dump(
        exclude={"max_bytes", "samples_per_insert", "tolerance", *_QUEUE_SETTINGS}
    )
    if TRAITS[table.kind].queue:
        settings |= {"stages": table.stages or (_ONLY_STAGE,), "order": table.order}
        settings |= {"max_started": table.max_started or 0, "lease": table.lease}
    settings["jpeg_quality"] = table.jpeg_quality if table.jpeg else 0
    settings |= {"samples_per_insert": ratio, "tolerance": tolerance}
    if table.storage == "disk" and table.max_bytes:
        settings["max_file_bytes"] = max(table.max_bytes // shards, 1)
    return TableSpec(**settings, shards=shards, id=id)


def check_storage(table: Table, data_dir: object) -> None:
    if table.storage == "disk" and data_dir is None:
        raise InvalidInputError(
            f"table {table.name!r} has storage='disk', which needs a folder for its files: give "
            f"the server a data_dir (--data-dir)"
        )


class ShardConfig(BaseModel):
    cluster: str
    index: int
    peers: list[str]
    host: str
    port: int
    metrics_port: int | None = None
    tables: list[Table]
    memory: int  # this process's share of the machine's, in bytes
    data_dir: Path | None
    socket_dir: Path | None = None
    fsync: Fsync
    salvage: bool
    token: str | None = Field(repr=False)
    admin_token: str | None = Field(default=None, repr=False)
    tls: TLS | None
    seed: int | None
    catalogue: str = ""  # with no data_dir: what the shard last gave its launcher to keep


def explain(error: pydantic.ValidationError, known: Iterable[str]) -> str:
    """Names the key of each fault, and the nearest known key to an unknown one."""
    known, lines = list(known), []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if fault["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(str(fault["loc"][-1]).lower(), known, n=1)
            hint = (
                f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
            )
            lines.append(f"unknown key {key!r}: {hint}")
        elif fault["type"].startswith("byte_size"):
            lines.append(f"{key}: expected bytes, such as 8GB or 512MiB; got {fault['input']!r}")
        elif key and fault["type"] != "missing":
            lines.append(f"{key}: {message}; got {fault['input']!r}")
        else:
            lines.append(f"{key}: {message}" if key else message)
    return "; ".join(lines)
