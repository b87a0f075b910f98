"""A table's transitions in a pickle: compressed block by block, in builtins and arrays alone.

A saved block has each transition's `episodes` and `endings`, oldest first. Its `columns` hold the
next observations, actions and rewards, by episode so that similar frames lie together. Its
`first_obs` has a row for each episode that is new in it. So every observation is saved once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from replay_common import chunks
from replay_common.arrays import Rows, joined_rows
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_common.steps import RUN, Steps
from replay_common.unpacking import unpack
from replay_server.integrations._blocks import Block

Column = bytes | tuple[list[bytes], list[int]]  # raw, or chunks and the rows in each


def save(blocks: Iterable[Block]) -> Iterator[dict[str, Any]]:
    begun = 0  # episodes so far
    for block in blocks:
        episodes, firsts, lengths = np.unique(block.episodes, return_index=True, return_counts=True)
        order, new = np.argsort(block.episodes, kind="stable"), firsts[episodes >= begun]
        begun += len(new)
        yield {
            "episodes": block.episodes,
            "endings": block.endings,
            "first_obs": [_packed(rows[new], [len(new)]) for rows in block.obs],
            "columns": [
                _packed(rows[order], lengths.tolist()) for rows in block.next_obs + block.rest
            ],
        }


def load(saved: Iterable[dict[str, Any]], schema: Schema) -> Iterator[Steps]:
    """One insert for each block, stamped in the order in which the transitions were stored."""
    split, stored = schema.obs_fields, 0
    # The open episodes in rising order, with the length and the last observation of each.
    going, reached = np.zeros(0, np.int64), np.zeros(0, np.int64)
    last_obs = [joined_rows([], 0, field.row_bytes) for field in schema.fields[:split]]
    for block in saved:
        episodes, lengths = np.unique(block["episodes"], return_counts=True)
        order, ends = np.argsort(block["episodes"], kind="stable"), np.cumsum(lengths)
        new = np.setdiff1d(episodes, going)
        going, reached = np.append(going, new), np.append(reached, np.zeros_like(new))
        first_obs = _unpacked(block["first_obs"], schema.fields[:split], len(new))
        last_obs = [np.concatenate(both) for both in zip(last_obs, first_obs, strict=True)]

        places, runs = going.searchsorted(episodes), np.zeros(len(episodes), RUN)
        runs["episode"], runs["start"], runs["length"] = episodes, reached[places], lengths
        runs["ending"] = block["endings"][order[ends - 1]]
        columns, obs = _unpacked(block["columns"], schema.fields, len(order)), []
        for last, following in zip(last_obs, columns[:split], strict=True):
            obs.append(np.insert(following, ends - lengths, last[places], axis=0))
            last[places] = following[ends - 1]
        yield Steps(len(order), obs, columns[split:], runs, stamps=stored + order)

        stored += len(order)
        reached[places] += lengths
        kept = ~np.isin(going, episodes[runs["ending"] != 0])
        going, reached, last_obs = going[kept], reached[kept], [rows[kept] for rows in last_obs]


def _packed(rows: Rows, run_lengths: list[int]) -> Column:
    if not len(rows) or rows.shape[1] < chunks.MIN_ROW_BYTES:
        return rows.tobytes()
    packed = chunks.pack(rows, run_lengths)
    return packed.blobs, packed.rows.tolist()


def _unpacked(columns: list[Column], fields: Sequence[Field], count: int) -> list[Rows]:
    def rows(column: Column, row_bytes: int) -> Rows:
        if isinstance(column, bytes):
            return joined_rows([column], count, row_bytes)
        packed = chunks.Chunks(column[0], np.array(column[1]))
        return unpack(packed, row_bytes, [np.arange(1, count + 1)])[0]

    return [rows(column, field.row_bytes) for column, field in zip(columns, fields, strict=True)]
