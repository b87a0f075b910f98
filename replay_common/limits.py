"""The limits that clients and shards both enforce, and the checks of plain numbers."""

import math
import numbers

from replay_common.errors import InvalidInputError

MIB = 1 << 20

MAX_SHARDS = 1024
MAX_TABLES = 1024
MAX_FIELDS = 1024
MAX_NESTING = 16
MAX_AXES = 16
MAX_NAME_LENGTH = 256
MAX_ITEM_BYTES = 128 * MIB
MAX_REQUEST_BYTES = 2 * MAX_ITEM_BYTES + 16 * MIB  # a run of one step holds two observations
MAX_REQUEST_STEPS = 1 << 20
MAX_REQUEST_RUNS = 1 << 16
MAX_ENVIRONMENTS = 1 << 15  # of one writer
MAX_BATCH_BYTES = 1024 * MIB
MAX_BATCH_STEPS = 1 << 22
MAX_WEIGHTS_BYTES = 4096 * MIB
MAX_WEIGHTS_FIELDS = 16_384
MAX_VIEW_LENGTH = 16_384
MAX_VIEW_BYTES = 128 * 1024  # each offset takes Python work to check, and memory in caches
MAX_OPEN_EPISODES = 1 << 18  # on one shard of a table, over all writers
MAX_AWAITED_STEPS = 1 << 20  # priority_lag times environments, for one actor
MAX_STAGES = 64
MAX_PREFETCHED_LEASES = 1024
MAX_GROUP_BYTES = 2 * MAX_ITEM_BYTES  # and of the data of one ack
MAX_REQUEST_BLOBS = 200_000  # a shard limits the list elements in a message


def within(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise InvalidInputError(f"{what}: {amount:,} is past the limit of {limit:,}")


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidInputError(f"{name} must be a whole number, at least {least}; got {value!r}")
    if most is not None:
        within(name, int(value), most)
    return int(value)


def real_number(name: str, value: object, least: float, most: float = math.inf) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if is_real else math.nan  # type: ignore[arg-type]
    if not least <= number <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise InvalidInputError(f"{name} must be a number, {bounds}; got {value!r}")
    return number
