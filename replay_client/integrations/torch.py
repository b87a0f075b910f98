"""Batches and weights as PyTorch tensors, and a table as a dataset."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from replay_client import Anneal, Batch, InvalidInputError, Learner, Ragged
from replay_common import limits
from replay_common.arrays import Array, as_array, name_of
from replay_common.extras import needs_extra
from replay_common.views.choice import checked_paths
from replay_common.views.view import View

with needs_extra("torch"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info

__all__ = ["ReplayDataset", "to_torch"]


def to_torch(nest: Any, device: "torch.device | str | int" = "cpu") -> Any:
    """Nested arrays, such as `Actor.weights` gives, as tensors with the same nesting and dtypes.

    On the CPU they share the arrays' memory. A copy to a GPU is pinned, and does not block.
    A `Ragged` keeps its class, and text and bytes stay as they are. An array that is in several
    places becomes one tensor, so tied weights stay tied.
    """
    try:
        return _map_leaves(_once_each(functools.partial(_tensor_on, torch.device(device))), nest)
    except Exception:
        _check_device(device)  # other errors, such as a full GPU's, keep their own types
        raise


def _check_device(device: "torch.device | str | int") -> None:
    try:
        torch.empty(0, device=torch.device(device))
    except Exception as error:  # each backend has its own type for being absent
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(f"device: can't use {device!r} ({cause})") from None


def _from_array(array: Array) -> torch.Tensor:
    try:
        if name_of(array.dtype) == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    except ValueError as error:  # such as negative strides
        raise InvalidInputError(f"to_torch: {error}") from None


def _tensor_on(device: torch.device, leaf: Any) -> torch.Tensor:
    tensor = leaf if isinstance(leaf, torch.Tensor) else _from_array(as_array(leaf, "to_torch"))
    if device.type == "cuda" and tensor.is_cpu:
        # Pinning copies, so the array may be overwritten while the transfer is under way.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def pinned(nest: Any) -> Any:
    return _map_leaves(_once_each(lambda leaf: leaf.pin_memory()), to_torch(nest))


def _once_each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    done: dict[int, tuple[Any, Any]] = {}  # with the leaf, so that no other can get its id

    def once(leaf: Any) -> Any:
        if id(leaf) not in done or np.isscalar(leaf):  # Python shares equal scalars as it likes
            done[id(leaf)] = leaf, function(leaf)
        return done[id(leaf)][1]

    return once


def _holds_text(leaf: Any) -> bool:
    is_objects = isinstance(leaf, np.ndarray) and leaf.dtype == object
    return is_objects and (not leaf.size or isinstance(leaf.flat[0], str | bytes))


def _map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) is np.ndarray and not nest.dtype.hasobject:  # the usual leaf, and quicker
        return function(nest)
    if nest is None or isinstance(nest, str | bytes) or _holds_text(nest):
        return nest
    if isinstance(nest, Ragged):
        return nest._map(function)
    if isinstance(nest, Mapping):
        return {key: _map_leaves(function, part) for key, part in nest.items()}
    if isinstance(nest, tuple | list):
        make = getattr(nest, "_make", type(nest))  # a named tuple's constructor takes no list
        return make([_map_leaves(function, part) for part in nest])
    return function(nest)


class ReplayDataset(IterableDataset[Batch]):
    """`learner.batches(...)` as CPU tensors, for a `DataLoader` with `batch_size=None`.

    Making one does not connect, so workers can still be forked. Each makes its own connection.
    """

    def __init__(
        self,
        learner: Learner,
        table: str | Mapping[str, float],
        batch_size: int,
        *,
        prefetch: int = 4,
        view: View | None = None,
        fields: Iterable[str] | None = None,
        newest: int | None = None,
        beta: float | Anneal = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(learner, Learner):
            raise InvalidInputError(f"learner: expected a Learner, got {type(learner).__name__}")
        if isinstance(beta, Anneal):
            # The count goes in shared memory, or each worker would count only its own batches, and
            # every pass would start again. Without a lock, a lost count delays beta by one batch.
            beta._count = torch.as_tensor(beta._count, device="cpu")
            beta._count.share_memory_()
        else:
            beta = limits.real_number("beta", beta, 0, 1)
        self._learner = learner
        self._batches = functools.partial(
            Learner.batches,
            table=table,
            batch_size=limits.whole_number("batch_size", batch_size, 1),
            prefetch=limits.whole_number("prefetch", prefetch, 1),
            view=view,
            fields=checked_paths(fields) or None,
            newest=newest,
            beta=beta,
            replace=replace,
            timeout=timeout,
        )

    def __iter__(self) -> Iterator[Batch]:
        learner = self._learner
        if get_worker_info() is not None:
            # With one seed, all workers would pick the same shards. Nor could any seed make
            # their batches repeat, since they race each other to the shards.
            learner = copy.copy(learner)
            learner._seed = None
        return map(Batch.to_torch, self._batches(learner))
