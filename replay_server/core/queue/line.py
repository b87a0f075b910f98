"""The groups that are ready at one stage, in the order in which they will be taken."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from replay_common.arrays import Array
from replay_server.core.queue.group import Group, headers_of

_BUCKET = 128  # groups. A bucket is split when it has twice as many.


class _Bucket:
    """Some consecutive groups. It is replaced and never changed, so what it caches stays true."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups

    @functools.cached_property
    def least_version(self) -> int:
        return int(headers_of(self.groups)["version"].min())

    @functools.cached_property
    def first_arrival(self) -> float:
        return float(headers_of(self.groups)["arrived"].min())


class Line:
    """A sorted list in buckets, so that no change costs more as the line grows."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._count = 0
        self._least_version = math.inf  # no group's is lower, though all may be higher

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Group]:
        """As they stand now, whatever changes afterwards."""
        return itertools.chain.from_iterable([bucket.groups for bucket in self._buckets])

    @property
    def first_arrival(self) -> float:
        return min((bucket.first_arrival for bucket in self._buckets), default=math.inf)

    def add(self, groups: list[Group]) -> None:
        self._count += len(groups)
        self._least_version = min(self._least_version, _Bucket(groups).least_version)
        buckets, rest = self._buckets, sorted(groups)
        while rest:  # from the back, a bucket at a time
            at = max(bisect.bisect(buckets, rest[-1], key=lambda bucket: bucket.groups[0]) - 1, 0)
            held = buckets[at].groups if buckets else []
            cut = bisect.bisect(rest, held[0]) if at else 0
            merged = sorted(held + rest[cut:])
            del rest[cut:]
            size = _BUCKET if len(merged) > 2 * _BUCKET else len(merged)
            starts = range(0, len(merged), size)
            buckets[at : at + 1] = [_Bucket(merged[start : start + size]) for start in starts]

    def first(self, count: int) -> list[Group]:
        groups = itertools.chain.from_iterable(bucket.groups for bucket in self._buckets)
        return list(itertools.islice(groups, count))

    def remove(self, keys: Array) -> list[Group]:
        """The groups with these keys, in the line's order. Unless all are here, it raises."""
        groups = self.first(len(keys))
        if headers_of(groups)["key"].tolist() == keys.tolist():
            self._remove_first(len(keys))
            return groups
        # Only after a salvage, which may have lost the records of the groups before them.
        masks, missing = {}, len(keys)
        for at, bucket in enumerate(self._buckets):
            masks[at] = np.isin(headers_of(bucket.groups)["key"], keys)
            if not (missing := missing - masks[at].sum()):
                return self._remove(masks)
        raise LookupError("a lease has groups that are not ready")

    def discard(self, keys: Array) -> list[Group]:
        """Removes those of these keys' groups that are here."""
        ends = np.cumsum([len(bucket.groups) for bucket in self._buckets], dtype=int)
        masks = np.split(np.isin(headers_of(self)["key"], keys), ends)
        return self._remove({at: mask for at, mask in enumerate(masks) if mask.any()})

    def has_below(self, version: int) -> bool:
        if self._least_version < version:
            versions = (bucket.least_version for bucket in self._buckets)
            self._least_version = min(versions, default=math.inf)
        return self._least_version < version

    def remove_below(self, version: int) -> list[Group]:
        return self._remove(
            {
                at: headers_of(bucket.groups)["version"] < version
                for at, bucket in enumerate(self._buckets)
                if bucket.least_version < version
            }
        )

    def _remove_first(self, count: int) -> None:
        self._count -= count
        while count:
            groups = self._buckets[0].groups
            self._buckets[:1] = [_Bucket(groups[count:])] if count < len(groups) else []
            count -= min(count, len(groups))

    def _remove(self, masks: dict[int, Array]) -> list[Group]:
        """`masks` says which groups go, for some of the buckets."""
        removed: list[Group] = []
        for at, mask in masks.items():
            groups = self._buckets[at].groups
            removed += itertools.compress(groups, mask.tolist())
            self._buckets[at] = _Bucket(list(itertools.compress(groups, (~mask).tolist())))
        self._buckets = [bucket for bucket in self._buckets if bucket.groups]
        self._count -= len(removed)
        return removed
