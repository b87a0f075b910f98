"""Users' values as NumPy arrays, cast only where nothing is lost."""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay_common.errors import InvalidInputError

Array = NDArray[Any]
Rows = NDArray[np.uint8]  # [rows, bytes of a row]: how shards see every field

# bfloat16 is sized here, so that a shard needs no ml_dtypes to store it.
ITEM_SIZES = {"bfloat16": 2} | {
    np.dtype(code).name: np.dtype(code).itemsize for code in "?bhiqBHIQefdFD"
}
DTYPE_ADVICE = (
    "A table's first insert fixes its dtypes: give that one the dtype that you need, such as 0.0 "
    "or np.float32(0) rather than 0"
)
RAGGED_ADVICE = "If its length is to vary, name it in Table(ragged=[...]) before the first insert"


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise InvalidInputError(
            "bfloat16 needs ml_dtypes: pip install 'replay-server[bfloat16]'"
        ) from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy works out in Python each time."""
    return dtype.name


def as_array(value: Any, where: str) -> Array:
    """Any array of numbers or bools, from NumPy, torch or JAX, or a scalar or list of them."""
    if type(value) is not np.ndarray:
        # Whoever has a tensor has imported torch.
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            value = _from_torch(value, where)
        elif hasattr(value, "state_dict"):
            raise InvalidInputError(
                f"{where}: expected arrays, got {type(value).__name__}: pass its .state_dict()"
            )
        if isinstance(value, np.ma.MaskedArray):
            raise InvalidInputError(f"{where}: a masked array would lose its mask; use .filled()")
        try:
            value = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InvalidInputError(f"{where}: expected an array of one shape ({error})") from None
    array: Array = value
    if name_of(array.dtype) not in ITEM_SIZES:
        came = f"dtype {array.dtype}"
        if array.dtype == object and array.size:
            came = f"an object array, holding {type(array.flat[0]).__name__}"
        raise InvalidInputError(f"{where}: expected numbers or bools, got {came}")
    return array


def _from_torch(tensor: Any, where: str) -> Any:
    import torch

    try:
        if tensor.dtype == torch.bfloat16:  # which torch hands to NumPy only as integers
            return tensor.view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InvalidInputError(f"{where}: this tensor can't be stored ({error})") from None


def cast(array: Array, dtype: np.dtype[Any], where: str, advice: str = DTYPE_ADVICE) -> Array:
    """`array` as `dtype`, if its values survive, or only change float width without overflow."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == dtype.kind == "f":  # the usual case, and quicker
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
        if not np.count_nonzero(np.isinf(result)):
            return result
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # what a cast loses is found below
        result = array.astype(dtype)
        if _family(array.dtype) == _family(dtype) != "whole":
            lost = np.isinf(result) & ~np.isinf(array)
        else:
            # Both ways: a comparison alone would round, and a round trip alone would wrap.
            lost = (result.astype(array.dtype) != array) | (result != array)
            lost |= _saturated(array, result) | _saturated(result, array)
            lost &= ~(np.isnan(array) & np.isnan(result))
    if lost.any():
        raise InvalidInputError(
            f"{where}: expected {dtype.name}, got {array.dtype.name} {array[lost].flat[0]}, which "
            f"{dtype.name} can't hold. {advice}".strip()
        )
    return result


def _family(dtype: np.dtype[Any]) -> str:
    return {"b": "whole", "i": "whole", "u": "whole", "c": "complex"}.get(dtype.kind, "float")


def _saturated(whole: Array, real: Array) -> Array | bool:
    """Where a float is one past an integer type's top, which some processors cast to the top."""
    if whole.dtype.kind not in "iu" or _family(real.dtype) != "float":
        return False
    return real.astype(np.float64) >= float(np.iinfo(whole.dtype).max + 1)


def as_rows(array: Array) -> Rows:
    """The bytes of each entry along the first axis. It may share memory with `array`."""
    if array.dtype.hasobject:  # the blobs of a field that varies in size
        return array.reshape(-1, 1)
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return flat.reshape(len(array), flat.size // max(len(array), 1))


def as_objects(values: list[Any]) -> Array:
    """`np.array` would make them fixed-width strings, and drop the zeros at their ends."""
    return np.fromiter(values, object, len(values))


def sizes_of(blobs: Any) -> Array:
    return np.fromiter(map(len, blobs), np.int64, len(blobs))


def picked(array: Array, order: Array | None) -> Array:
    """These entries, or all as they stand, in memory that can be written."""
    if order is not None:
        return array.take(order, axis=0)
    return array if array.flags.writeable else array.copy()


def ranges(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, end to end."""
    ends = np.cumsum(lengths)
    offsets: Array = np.repeat(starts - (ends - lengths), lengths)
    return offsets + np.arange(len(offsets))


def spans(sizes: Array, most: int, most_bytes: int) -> Iterator[slice]:
    """Splits things of these sizes, at most `most` to a span. One that is too large goes alone."""
    totals, start = np.cumsum(sizes), 0
    while start < len(sizes):
        fitting = int(totals.searchsorted(totals[start] - sizes[start] + most_bytes, "right"))
        stop = min(max(fitting, start + 1), start + most)
        yield slice(start, stop)
        start = stop
