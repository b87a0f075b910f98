"""Proof that a contender did the work that it is credited with. No check runs in a timed span."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.tapes import Array, Columns, Tape
from benchmarks.workloads import SEQUENCE_LENGTH, SEQUENCE_PERIOD


class WrongResultError(Exception):
    """A contender lost data or returned the wrong data, so its figures mean nothing."""


def check_transitions(tape: Tape, drawn: Columns, size: int, frame_stack: int) -> None:
    steps = _trace(tape, drawn["reward"], size)
    check_equal(drawn, tape.transitions(steps, frame_stack))


def check_sequences(tape: Tape, drawn: Columns, size: int, frames: int) -> None:
    steps = _trace(tape, drawn["reward"][:, 0], size)
    episode = tape.episode[steps]
    offsets = steps - tape.starts[episode]
    if np.any(offsets % SEQUENCE_PERIOD | (offsets + SEQUENCE_LENGTH > tape.lengths[episode])):
        raise WrongResultError("a sequence starts off its period or runs past its episode")
    expected = tape.sequences(steps, SEQUENCE_LENGTH)
    check_equal(drawn, {**expected, "obs": expected["obs"][:, :frames]})


def check_equal(drawn: Columns, expected: Columns) -> None:
    for name, column in expected.items():
        if drawn[name].dtype != column.dtype or not np.array_equal(drawn[name], column):
            raise WrongResultError(f"the {name} drawn is not the {name} written")


def check_variety(batches: Sequence[Columns]) -> None:
    """Four batches or more must not be one batch, or a few steps, over and over."""
    rewards = np.concatenate([batch["reward"] for batch in batches])
    distinct = len(np.unique(rewards, axis=0))
    if 2 * distinct < len(rewards):
        raise WrongResultError(f"only {distinct} of {len(rewards)} draws are distinct")


def check_spread(keys: Array, capacity: int) -> None:
    """Of keys that count steps. Draws from a small part of a table would stay in the cache."""
    tenths = np.unique((keys - keys.min()) * 10 // capacity)
    if len(tenths) < 8:
        raise WrongResultError(f"the draws come from only {len(tenths)} tenths of the table")


def check_favoured(favourites: Array, draws: Iterable[Array]) -> None:
    """Keys given a huge priority must take over, once the prefetched batches are used up."""
    if not any(np.isin(keys, favourites).mean() > 0.9 for keys in itertools.islice(draws, 200)):
        raise WrongResultError("priority updates had no effect on the draws")


def check_count(written: int, inserted: int) -> None:
    if written != inserted:
        raise WrongResultError(f"{written:,} steps were written, but {inserted:,} arrived")


def _trace(tape: Tape, rewards: Array, size: int) -> Array:
    """The steps that these rewards number."""
    if rewards.shape != (size,):
        raise WrongResultError(f"expected {size} draws, got rewards of shape {rewards.shape}")
    if not np.all((rewards >= 0) & (rewards < len(tape))):
        raise WrongResultError("a reward drawn was never written")
    return rewards.astype(np.int64)
