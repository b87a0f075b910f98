"""Unpacks many small LZ4 blocks by one call.

Each call lets go of the GIL. Threads that make one for each block spend much of their time waiting
to get it back.
"""

import functools
import struct
from collections.abc import Sequence

import cramjam

from replay_common.chunks import MAX_CHUNK_ROWS, MIN_ROW_BYTES

_MOST_BLOCK_BYTES = 256 * 1024
# A magic number; that blocks are independent; that they unpack to at most that; and a checksum.
_FRAME_START = bytes.fromhex("04224d18 60 50 fb")
_length = struct.Struct("<I").pack


def suits(row_bytes: int) -> bool:
    """Any chunk of such rows fits in a frame's block, and a match can reach back over a row."""
    return MIN_ROW_BYTES <= row_bytes <= _MOST_BLOCK_BYTES // MAX_CHUNK_ROWS


@functools.lru_cache(maxsize=64)
def zeros(size: int) -> bytes:
    return bytes(cramjam.lz4.compress_block(bytes(size), store_size=False))


def unpack_end_to_end(blocks: Sequence[bytes], room: memoryview) -> None:
    """As the blocks of one frame."""
    parts = [_FRAME_START, *[b""] * (2 * len(blocks)), _length(0)]
    parts[1:-1:2], parts[2:-1:2] = map(_length, map(len, blocks)), blocks
    cramjam.lz4.decompress_into(b"".join(parts), room)


def unpack_apart(blocks: Sequence[bytes], room: memoryview, gap: int) -> bool:
    """As one block, with `gap` bytes of waste between them. It copies less than a frame does.

    False if that fails, since an encoder other than LZ4's own may end a block in another way.
    """
    # A block ends with literals whose match has 4 bytes, but no offset. So give it one, and add a
    # match for the rest of the gap, whose length past 19 is spelt in bytes of 255.
    offset, (whole, rest) = gap.to_bytes(2, "little"), divmod(gap - 4 - 19, 255)
    joint = offset + b"\x0f" + offset + b"\xff" * whole + bytes([rest])
    try:
        return cramjam.lz4.decompress_block_into(joint.join(blocks), room, len(room)) == len(room)
    except cramjam.DecompressionError:
        return False
