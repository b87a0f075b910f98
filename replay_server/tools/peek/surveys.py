"""What `peek` finds out about each type of field, and how it says so."""

from typing import Any

from replay_common.arrays import Array, sizes_of
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.pictures import PictureField, simplejpeg
from replay_common.variable_fields import BytesField, RaggedField, TextField
from replay_server.tools.peek.fields import Summary
from replay_server.tools.terminal import print_grid, say

_SAMPLE_LENGTH = 60


class Survey:
    """Of a field of fixed size."""

    def __init__(self, field: Field) -> None:
        self.field, self._numbers, self._lengths = field, Summary(), Summary()

    def add(self, rows: Array) -> None:
        self._add(self.field.decode(rows, (len(rows),)))

    def _add(self, values: Any) -> None:
        self._numbers.add(values)

    @property
    def has_lengths(self) -> bool:
        return self._lengths.count > 0

    def cells(self) -> list[str]:
        return [self.field.path, self.field.dtype, self._shape(), *self._figures()]

    def remark(self) -> str:
        """What the cells have no place for, if it `has_lengths`."""
        return ""

    def _shape(self) -> str:
        return str(self.field.shape)

    def _figures(self) -> list[str]:
        numbers, figures = self._numbers, ["-"] * 4
        if numbers.count:
            values = (numbers.least, numbers.most, numbers.mean, numbers.std)
            figures = [f"{each:d}" if isinstance(each, int) else f"{each:.5g}" for each in values]
        return [*figures, f"{numbers.nans:,}", f"{numbers.infinities:,}"]

    def _range(self, unit: str) -> str:
        lengths = self._lengths
        return f"{lengths.least:,} to {lengths.most:,} {unit}, {lengths.mean:,.1f} on average"


class _RaggedSurvey(Survey):
    def _add(self, values: Any) -> None:
        self._numbers.add(values.values)
        self._lengths.add(values.lengths)

    def _shape(self) -> str:
        return f"({', '.join(['any', *map(str, self.field.shape)])})"

    def remark(self) -> str:
        return self._range("entries")


class _StringSurvey(Survey):
    """Text or bytes."""

    _sample: str | bytes = ""

    def _add(self, values: Any) -> None:
        self._lengths.add(sizes_of(values))
        self._sample = next(filter(None, values[::-1]), self._sample)

    def _figures(self) -> list[str]:
        return ["-"] * 6

    def remark(self) -> str:
        lengths = self._range("characters" if isinstance(self.field, TextField) else "bytes")
        return f"{lengths}, such as {excerpt(self._sample)}" if self._sample else lengths


class _PictureSurvey(Survey):
    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self._obstacle = ""  # to decoding. The sizes are known all the same.
        try:
            simplejpeg()
        except InvalidInputError as error:
            self._obstacle = f". Not decoded: {error}"

    def add(self, rows: Array) -> None:
        self._lengths.add(sizes_of(rows.reshape(-1)))
        if not self._obstacle:
            super().add(rows)

    def remark(self) -> str:
        return f"JPEGs of {self._range('bytes')}{self._obstacle}"


_SURVEYS: dict[type[Field], type[Survey]] = {
    Field: Survey,
    RaggedField: _RaggedSurvey,
    TextField: _StringSurvey,
    BytesField: _StringSurvey,
    PictureField: _PictureSurvey,
}


def survey_of(field: Field) -> Survey:
    return _SURVEYS[type(field)](field)


def print_surveys(surveys: list[Survey]) -> None:
    figures = ("min", "max", "mean", "std", "NaN", "inf")
    print_grid(("field", "dtype", "shape"), figures, (survey.cells() for survey in surveys))
    for survey in surveys:
        if survey.has_lengths:
            say(f"{survey.field.path}: {survey.remark()}")


def excerpt(text: str | bytes) -> str:
    return f"{text[:_SAMPLE_LENGTH]!r}{'...' if len(text) > _SAMPLE_LENGTH else ''}"
