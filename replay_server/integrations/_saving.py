"""A table's transitions in a pickle: compressed block by block, in builtins and arrays alone.

A saved block has each transition's `episodes` and `endings`, oldest first. Its `columns` hold the
next observations and the steps' other fields, by episode so that similar frames lie together. Its
`first_obs` has a row for each episode that is new in it. So every observation is saved once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from replay_common.arrays import Array, Rows
from replay_common.chunks import Chunks
from replay_common.codecs import codec_for
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_common.steps import RUN, Steps
from replay_server.integrations._blocks import TransitionRows

_Saved = (
    bytes | tuple[list[bytes], list[int]]
)  # a column: its bytes, or chunks and the rows in each


def save(blocks: Iterable[TransitionRows], schema: Schema) -> Iterator[dict[str, Any]]:
    obs_fields, begun = schema.fields[: schema.obs_fields], 0  # episodes so far
    for block in blocks:
        episodes, firsts, lengths = np.unique(block.episodes, return_index=True, return_counts=True)
        order, new = np.argsort(block.episodes, kind="stable"), firsts[episodes >= begun]
        begun += len(new)
        yield {
            "episodes": block.episodes,
            "endings": block.endings,
            "first_obs": _packed(block.obs, obs_fields, new, np.array([len(new)])),
            "columns": _packed(block.next_obs + block.rest, schema.fields, order, lengths),
        }


def load(saved: Iterable[dict[str, Any]], schema: Schema) -> Iterator[Steps]:
    """One insert for each block, stamped in the order in which the transitions were stored."""
    split, stored = schema.obs_fields, 0
    # The open episodes in rising order, with the length and the last observation of each.
    open_episodes, reached = np.zeros(0, np.int64), np.zeros(0, np.int64)
    last_obs = [field.rows([], 0) for field in schema.fields[:split]]
    for block in saved:
        episodes, lengths = np.unique(block["episodes"], return_counts=True)
        order, ends = np.argsort(block["episodes"], kind="stable"), np.cumsum(lengths)
        new = np.setdiff1d(episodes, open_episodes)
        open_episodes, reached = (
            np.append(open_episodes, new),
            np.append(reached, np.zeros_like(new)),
        )
        first_obs = _unpacked(block["first_obs"], schema.fields[:split], len(new))
        last_obs = [np.concatenate(both) for both in zip(last_obs, first_obs, strict=True)]

        places, runs = open_episodes.searchsorted(episodes), np.zeros(len(episodes), RUN)
        runs["episode"], runs["start"], runs["length"] = episodes, reached[places], lengths
        runs["ending"] = block["endings"][order[ends - 1]]
        columns, obs = _unpacked(block["columns"], schema.fields, len(order)), []
        for last, following in zip(last_obs, columns[:split], strict=True):
            obs.append(np.insert(following, ends - lengths, last[places], axis=0))
            last[places] = following[ends - 1]
        yield Steps(len(order), obs, columns[split:], runs, stamps=stored + order)

        stored += len(order)
        reached[places] += lengths
        kept = ~np.isin(open_episodes, episodes[runs["ending"] != 0])
        open_episodes, reached = open_episodes[kept], reached[kept]
        last_obs = [rows[kept] for rows in last_obs]


def _packed(
    columns: list[Rows], fields: Sequence[Field], chosen: Array, run_lengths: Array
) -> list[_Saved]:
    def saved(rows: Rows, field: Field) -> _Saved:
        chunks = codec_for(field, "auto").pack(rows, run_lengths) if len(rows) else None
        return rows.tobytes() if chunks is None else (chunks.blobs, chunks.rows.tolist())

    return [saved(rows[chosen], field) for rows, field in zip(columns, fields, strict=True)]


def _unpacked(columns: list[_Saved], fields: Sequence[Field], count: int) -> list[Rows]:
    def rows(column: _Saved, field: Field) -> Rows:
        if isinstance(column, bytes):
            return field.rows([column], count)
        chunks = Chunks(column[0], np.array(column[1]))
        wanted = np.arange(1, count + 1)
        if field.varies:  # a chunk is one value, for the rows that repeat it
            wanted = np.repeat(np.arange(len(chunks.rows)) + 1, chunks.rows)
        return field.unpack(chunks, [wanted])[0]

    return [rows(column, field) for column, field in zip(columns, fields, strict=True)]
