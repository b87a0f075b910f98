"""Which type each field gets, from its first value and the paths in the table's settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_common.arrays import as_array, name_of
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Nest, child_path, fixed_field, infer
from replay_common.paths import check_paths, dotted, is_named
from replay_common.pictures import PictureField
from replay_common.ragged import Ragged
from replay_common.schema import Schema
from replay_common.variable_fields import BytesField, RaggedField, TextField, unwrapped


@dataclass(frozen=True)
class FieldTypes:
    ragged: tuple[str, ...]
    jpeg: tuple[str, ...]
    jpeg_quality: int

    def infer(
        self, value: Any, part: str, batched: bool = False, known: Iterable[Field] = ()
    ) -> Nest:
        """The nest of a first value. If `batched`, each leaf's first axis is not part of it.

        Where the value has one of the `known` fields, that keeps its type.
        """
        by_path = {field.path: field for field in known}

        def field_for(value: Any, path: str, batched: bool) -> Field | None:
            return by_path.get(path) or self._field_for(value, path, batched)

        return infer(value, part, batched, special=field_for)

    def is_ragged(self, path: str) -> bool:
        return bool(self.ragged) and is_named(dotted(path), self.ragged)

    def _is_picture(self, path: str) -> bool:
        return bool(self.jpeg) and is_named(dotted(path), self.jpeg)

    def _field_for(self, value: Any, path: str, batched: bool) -> Field | None:
        """None for a container, or a field of fixed size."""
        if isinstance(value, Mapping):
            return None
        first = _first_row(value) if batched else unwrapped(value)
        if isinstance(first, str):
            return TextField(path)
        if isinstance(first, bytes | bytearray):
            return BytesField(path)
        if isinstance(value, np.ndarray) and value.dtype.kind in "SUT" and value.ndim > batched:
            raise InvalidInputError(
                f"{path}: text or bytes are one value for each item, and this is an array of them"
            )
        if isinstance(value, Ragged) or (self.is_ragged(path) and not _nests(value, path, batched)):
            return _ragged_field(value, path, batched)
        if self._is_picture(path) and not isinstance(value, list | tuple):
            fixed = fixed_field(value, path, batched)
            return PictureField(path, fixed.dtype, fixed.shape, self.jpeg_quality)
        return None

    def check_paths(self, table: str, fields: Iterable[Field]) -> None:
        """Refuses a path that names none of these fields."""
        names = [dotted(field.path) for field in fields] if self.ragged or self.jpeg else []
        check_paths(f"table {table!r}: ragged", self.ragged, names)
        check_paths(f"table {table!r}: jpeg", self.jpeg, names)

    def check(self, table: str, schema: Schema) -> None:
        """Refuses a schema that does not follow these settings."""
        names = [dotted(field.path) for field in schema.fields] if self.jpeg else []
        for path in set(self.jpeg) & set(names):
            if others := [name for name in names if name != path and is_named(name, [path])]:
                raise InvalidInputError(
                    f"table {table!r}: the jpeg path {path!r} is a field, but names {others[0]!r} "
                    f"too, which would lose detail: rename one of the two"
                )
        for field in schema.fields:
            quality = field.quality if isinstance(field, PictureField) else None
            fault = ""
            if field.varies and field.is_reward:
                fault = "a reward must be numbers of one shape, since shards add rewards up"
            elif quality != (self.jpeg_quality if self._is_picture(field.path) else None):
                fault = f"its settings are jpeg={list(self.jpeg)}"
                fault += f", jpeg_quality={self.jpeg_quality}" if self.jpeg else ""
            elif self.is_ragged(field.path) and (quality or not field.varies):
                fault = f"its settings are ragged={list(self.ragged)}"
            if fault:
                raise InvalidInputError(f"table {table!r} can't hold {field}: {fault}")


def _first_row(value: Any) -> Any:
    """Of a value with a leading axis. Text by itself is returned too, to be refused later."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return value[0] if len(value) else None
    return value


def _nests(value: Any, path: str, batched: bool) -> bool:
    """Under a ragged path: whether this is a container of fields, and not one field's value."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if any(isinstance(each, Mapping | Ragged | str | bytes) for each in value):
        if isinstance(value, tuple):
            return True
        raise InvalidInputError(
            f"{path}: a ragged field holds numbers, and this is a list of other things. Store a "
            f"list whose length varies, such as a chat, as one text, with json.dumps"
        )
    axes, first = 0, value[0]
    while isinstance(first, list | tuple):
        axes, first = axes + 1, first[0] if first else None
    if isinstance(value, tuple) and axes + len(getattr(first, "shape", ())) > batched:
        raise InvalidInputError(
            f"{path}: this tuple could be one ragged field, or several. For one, give a list. For "
            f"several, name each, as in ragged=[{dotted(child_path(path, 0))!r}, ...]"
        )
    return False


def _ragged_field(value: Any, path: str, batched: bool) -> RaggedField:
    if not isinstance(value, Ragged):
        try:
            value = Ragged(value if batched else [value])
        except (InvalidInputError, TypeError) as error:
            rows = "a list of rows, or a Ragged" if batched else "an array, or a list of numbers"
            raise InvalidInputError(f"{path}: a ragged field takes {rows} ({error})") from None
    if not value._shows_dtype:
        raise InvalidInputError(
            f"{path}: an empty list shows no dtype, so it can't be a ragged field's first value. "
            f"Give an empty array instead, such as np.zeros(0, np.int32)"
        )
    values = as_array(value.values, path)
    return RaggedField(path, name_of(values.dtype), values.shape[1:])
