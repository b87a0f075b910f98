"""A table's schema: how its values are nested, and the dtype and shape of each field."""

import functools
from dataclasses import dataclass
from dataclasses import field as dataclass_field

from replay_common import limits
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Nest, check_sizes, fields_of


@dataclass(frozen=True)
class Schema:
    """Either {"item"}, or {"obs", "action", "reward"} and perhaps "extras", in that order.

    With no parts it is false, and stands for the schema that a new table has yet to get.
    """

    parts: dict[str, Nest]
    fields: tuple[Field, ...] = dataclass_field(init=False, compare=False, repr=False)
    numbers: dict[str, range] = dataclass_field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        fields: list[Field] = []
        numbers = {}
        for name, nest in self.parts.items():
            first = len(fields)
            fields += fields_of(nest)
            numbers[name] = range(first, len(fields))
        object.__setattr__(self, "fields", tuple(fields))
        object.__setattr__(self, "numbers", numbers)
        if self.parts and not fields:
            raise InvalidInputError("there is nothing to store: no array or scalar was given")
        check_sizes(fields, "one item", limits.MAX_FIELDS, limits.MAX_ITEM_BYTES)

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def episodic(self) -> bool:
        return "obs" in self.parts

    @functools.cached_property
    def obs_fields(self) -> int:
        """How many of the first fields are the observation's."""
        return len(self.numbers.get("obs", ()))

    @functools.cached_property
    def row_bytes(self) -> int:
        return sum(field.row_bytes for field in self.fields)

    @functools.cached_property
    def varying(self) -> tuple[int, ...]:
        """The numbers of the fields that vary in size."""
        return tuple(number for number, field in enumerate(self.fields) if field.varies)

    def __hash__(self) -> int:
        return len(self.fields) ^ self.row_bytes  # quick, since it is a key at every draw

    def __str__(self) -> str:
        return ", ".join(map(str, self.fields))
