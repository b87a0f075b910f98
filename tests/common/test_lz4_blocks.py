"""Blocks that are unpacked together give what they give one by one."""

import cramjam
import numpy as np
import pytest

from replay_common import chunks
from replay_common.chunks import Chunks
from replay_common.unpacking import unpack

ORDERS = {
    "stacks": lambda rng, count: rng.integers(count - 3, size=(90, 1)) + np.arange(4),
    "sequences": lambda rng, count: rng.integers(count - 49, size=(9, 1)) + np.arange(50),
}


def sparse_rows(rng, count, width):
    return (rng.random((count, width)) < 0.01) * rng.integers(256, size=width, dtype=np.uint8)


def assert_unpacks(packed, rows, wanted):
    chunks.check(packed, rows.shape[1], "rows")
    [found] = unpack(packed, rows.shape[1], [wanted])
    np.testing.assert_array_equal(found, np.vstack([0 * rows[:1], rows])[wanted])


# At 2,063 the length of a gap is spelt with a last byte of 0.
@pytest.mark.parametrize("width", [2048, 2062, 2063, 7056, 16_384, 16_385])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("raw", [False, True])
def test_rows_come_back_whatever_their_size(width, order, raw):
    rng = np.random.default_rng(width)
    rows = sparse_rows(rng, 120, width)
    if raw:
        rows[60:70] = rng.integers(256, size=(10, width))
    wanted = ORDERS[order](rng, len(rows))
    wanted[0] = 0
    assert_unpacks(chunks.pack(rows, [31, 1, 88]), rows, wanted)


@pytest.mark.parametrize("order", ORDERS)
def test_the_longest_chunks_that_a_shard_takes(order):
    rng = np.random.default_rng(0)
    rows = sparse_rows(rng, 96, 16_384)
    blobs = [bytes(cramjam.lz4.compress_block(b, store_size=False)) for b in rows.reshape(6, -1)]
    assert_unpacks(Chunks(blobs, np.full(6, 16)), rows, ORDERS[order](rng, len(rows)))


@pytest.mark.parametrize("unused", [0, 1, 15])
@pytest.mark.parametrize("order", ORDERS)
def test_blocks_whose_last_token_has_unused_bits_set(order, unused):
    def block(value):  # one literal, a match of 2,035, and 12 literals
        match = bytes([0x1F, value, 1, 0, *[255] * 7, 2035 - 19 - 7 * 255])
        return match + bytes([0xC0 | unused, *[value] * 12])

    rows = np.arange(1, 81, dtype=np.uint8).repeat(2048).reshape(80, 2048)
    packed = Chunks([block(value) for value in range(1, 81)], np.ones(80, np.int64))
    assert_unpacks(packed, rows, ORDERS[order](np.random.default_rng(0), 80))
