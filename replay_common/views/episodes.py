"""Whole episodes. A shard sends them end to end, since the longest may be on another shard."""

from dataclasses import dataclass

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, ranges
from replay_common.drawn import Drawn, Label, Outputs
from replay_common.schema import Schema
from replay_common.views.view import Reader, StepBytes, View, Window

_FLAG_BYTES = 3  # mask, terminated and truncated


@dataclass(frozen=True)
class Episodes(View):
    """Whole, finished episodes: padded to the batch's longest, or `packed` end to end."""

    name = "episodes"
    length_varies = True

    packed: bool = False

    def __post_init__(self) -> None:
        self._check_flag("packed")

    @property
    def window(self) -> Window:
        return Window(whole=True)

    @property
    def observation_names(self) -> tuple[str, ...]:
        return ("obs", "next_obs") if self.packed else ("obs",)

    @property
    def computed_names(self) -> tuple[str, ...]:
        return "terminated", "truncated", "length", *(() if self.packed else ("mask",))

    def needs(self, labels: frozenset[Label], schema: Schema) -> frozenset[Label]:
        sent = {("obs" if name == "next_obs" else name, number) for name, number in labels}
        return frozenset({*sent, ("length", None)})

    @property
    def is_in_version_1(self) -> bool:
        return True

    def cost(self, step: StepBytes) -> int:
        return step.obs + step.rest

    def count_steps(self, reader: Reader, slots: Array) -> int:
        return int(reader.episode_lengths(slots).sum())

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        lengths, steps = reader.episode_lengths(slots), reader.whole_episodes(slots)
        following, ends = reader.ahead(steps, 1)[1], np.cumsum(lengths)
        return {
            **reader.observations("obs", np.insert(steps, ends, following[ends - 1])),
            **reader.rows("action", steps),
            **reader.rows("reward", steps),
            **reader.flags(following),
            **reader.rows("extras", steps),
            ("length", None): lengths,
        }

    def check_batch(self, drawn: Drawn, step: StepBytes) -> None:
        lengths, what = drawn.outputs["length", None], "bytes in one batch"
        if self.packed:
            size = int(lengths.sum()) * (2 * step.obs + step.rest)
        else:
            size = len(lengths) * (int(lengths.max()) + 1) * (self.cost(step) + _FLAG_BYTES)
            what += (
                f", with each episode padded to {lengths.max():,} steps "
                f"(Episodes(packed=True) adds no padding)"
            )
        limits.within(what, size + drawn.decoded_bytes(), limits.MAX_BATCH_BYTES)

    def arrange(self, outputs: Outputs, order: Array | None) -> Outputs:
        lengths = outputs.pop(("length", None))
        order = np.arange(len(lengths)) if order is None else order
        firsts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
        steps, first_obs = ranges(firsts, lengths), firsts + order  # each has one more observation
        arranged: Outputs = {}
        if self.packed:
            before = ranges(first_obs, lengths)
            for (name, number), rows in outputs.items():
                arranged[name, number] = rows.take(before if name == "obs" else steps, axis=0)
                if name == "obs":
                    arranged["next_obs", number] = rows.take(before + 1, axis=0)
        else:
            seen = np.arange(lengths.max() + 1) <= lengths[:, None]  # [batch, time + 1]
            mask, observations = seen[:, 1:].copy(), ranges(first_obs, lengths + 1)
            for (name, number), rows in outputs.items():
                real, picks = (seen, observations) if name == "obs" else (mask, steps)
                arranged[name, number] = np.zeros(real.shape + rows.shape[1:], rows.dtype)
                arranged[name, number][real] = rows.take(picks, axis=0)
            arranged["mask", None] = mask
        return arranged | {("length", None): lengths}
