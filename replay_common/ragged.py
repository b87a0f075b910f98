"""Rows of different lengths, held end to end."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Self

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, as_array, cast, ranges
from replay_common.errors import InvalidInputError


class Ragged:
    """Arrays whose first axes differ in length. Their dtype and other axes are the same."""

    values: Any
    """The rows, end to end."""
    lengths: Any
    """int64: each row's length, shaped as the leading axes."""
    offsets: Any
    """int64: where each row starts in `values`, and then where the last one ends."""

    def __init__(self, rows: Iterable[Any]) -> None:
        rows = list(rows)
        # An empty list shows neither a dtype nor the other axes, so it takes its neighbours'.
        arrays = [as_array(row, "a row of a Ragged") for row in rows if not is_bare(row)]
        if any(each.shape != (0,) for each in arrays):  # and so does `np.array([])`, a float64
            arrays = [each for each in arrays if each.shape != (0,)]
        if any(not each.ndim or each.shape[1:] != arrays[0].shape[1:] for each in arrays):
            shapes = sorted({each.shape for each in arrays})[:4]
            raise InvalidInputError(
                f"a Ragged's rows need a first axis, and may differ only there; got shapes {shapes}"
            )
        values = np.concatenate(arrays) if arrays else np.empty(0)
        for each in arrays:
            cast(each, values.dtype, "a row of a Ragged", advice="Give all rows one dtype")
        self._set(values, np.array([len(row) for row in rows], np.int64))
        self._shows_dtype = bool(arrays)

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any) -> Self:
        """`values` holds the rows end to end, and is not copied."""
        rows, counts = as_array(values, "values"), as_array(lengths, "lengths")
        if counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0):
            raise InvalidInputError("lengths must be whole numbers, at least 0")
        if not rows.ndim:
            raise InvalidInputError("values: expected the rows end to end, got a scalar")
        if (total := counts.sum(dtype=np.float64)) != len(rows):  # whole numbers could wrap
            raise InvalidInputError(
                f"lengths add up to {total:,.0f}, but there are {len(rows):,} values"
            )
        ragged = cls.__new__(cls)
        ragged._set(rows, counts.astype(np.int64))
        ragged._shows_dtype = not is_bare(values)
        return ragged

    def _set(self, values: Array, lengths: Array) -> None:
        self.values, self.lengths = values, lengths
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        # A thread that prefetches may come here while another is still importing JAX.
        if hasattr(sys.modules.get("jax"), "tree_util"):
            with contextlib.suppress(ValueError):  # another thread has just registered it
                _register_with_jax()

    @classmethod
    def _of(cls, values: Any, lengths: Any, offsets: Any) -> Self:
        """From arrays of any library, which are taken on trust."""
        ragged = cls.__new__(cls)
        vars(ragged).update(values=values, lengths=lengths, offsets=offsets, _shows_dtype=True)
        return ragged

    def _map(self, function: Callable[[Any], Any]) -> Self:
        return self._of(*map(function, (self.values, self.lengths, self.offsets)))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Along the first axis: one row, or else a Ragged. Consecutive rows are not copied."""
        lengths, offsets = _known(self.lengths), _known(self.offsets)
        index = index if isinstance(index, int | slice | tuple | list) else as_array(index, "index")
        starts, lengths = offsets[:-1].reshape(lengths.shape)[index], lengths[index]
        if not lengths.ndim:
            return self.values[int(starts) : int(starts + lengths)]
        starts, offsets = starts.reshape(-1), np.concatenate([[0], np.cumsum(lengths)])
        first = int(starts[0]) if len(starts) else 0
        if np.array_equal(starts, first + offsets[:-1]):
            values = self.values[first : first + int(offsets[-1])]
        else:
            values = self.values[ranges(starts, lengths.reshape(-1))]
        return self._of(values, self._like_values(lengths), self._like_values(offsets))

    def padded(
        self, length: int | None = None, *, fill: Any = 0, side: Literal["left", "right"] = "right"
    ) -> tuple[Any, Any]:
        """An array with `fill` on that side of each row, and a mask that is true for real values.

        `length` defaults to the longest row's. A shorter one is refused, since it would cut a row.
        """
        if side not in ("left", "right"):
            raise InvalidInputError(f"side must be 'left' or 'right'; got {side!r}")
        lengths = _known(self.lengths)
        longest = int(lengths.max(initial=0))
        length = longest if length is None else limits.whole_number("length", length, 0)
        if length < longest:
            raise InvalidInputError(f"a length of {length:,} would cut a row of {longest:,}")
        places = np.arange(length) if side == "right" else np.arange(length)[::-1]
        mask = self._like_values(places < lengths[..., None])
        shape = (*lengths.shape, length, *self.values.shape[1:])
        dtype = as_array(self.values[:0], "values").dtype
        fill = cast(as_array(fill, "fill"), dtype, "fill", advice="")
        if hasattr(self.values, "new_full"):  # a tensor, which stays on its device
            array = self.values.new_full(shape, fill.item())
        else:
            array = np.full(shape, fill)
        _assignable(array)[mask] = _assignable(self.values)
        return array, mask

    def _like_values(self, array: Array) -> Any:
        if not hasattr(self.values, "new_full"):
            return array
        return sys.modules["torch"].from_numpy(array.copy()).to(self.values.device)

    def __repr__(self) -> str:
        return f"Ragged.from_lengths({self.values!r}, {self.lengths!r})"


def _known(numbers: Any) -> Array:
    try:
        return as_array(numbers, "a Ragged's lengths")
    except InvalidInputError as error:
        raise InvalidInputError(
            "a Ragged's lengths can't be read, as when they are traced: index or pad it outside "
            "the compiled function, or use its .values and .offsets inside"
        ) from error


def _assignable(array: Any) -> Any:
    """PyTorch assigns through a mask to no uint16, a common dtype for tokens, nor to wider ones."""
    if not hasattr(array, "new_full") or array.is_signed():
        return array
    return array.view(getattr(sys.modules["torch"], f"int{8 * array.element_size()}"))


def is_bare(value: Any) -> bool:
    """Whether it is an empty list, which shows no dtype."""
    return isinstance(value, list | tuple) and not value


@functools.cache
def _register_with_jax() -> None:
    """So that `jax.device_put` and `jax.tree.map` reach the three arrays."""
    sys.modules["jax"].tree_util.register_pytree_node(
        Ragged,
        lambda ragged: ((ragged.values, ragged.lengths, ragged.offsets), None),
        lambda _, arrays: Ragged._of(*arrays),
    )
