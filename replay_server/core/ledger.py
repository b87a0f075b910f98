"""What every shard has inserted and drawn, for holding a ratio over the cluster."""

from collections.abc import Sequence

from replay_common.settings import TableSpec

_MAX_CREDIT = 1 << 61  # clients add these up as int64


class Counts:
    """One of each for every shard. They only rise, so news is merged by taking the larger."""

    def __init__(self, shards: int) -> None:
        self.inserted = [0] * shards
        self.sampled = [0] * shards

    def merge(self, inserted: Sequence[int], sampled: Sequence[int]) -> None:
        self.inserted = list(map(max, self.inserted, inserted))
        self.sampled = list(map(max, self.sampled, sampled))


class Ledger(Counts):
    """A lost shard's last counts stand. One that comes back empty goes on from what it hears."""

    def __init__(self, spec: TableSpec) -> None:
        super().__init__(spec.shards)
        self._ratio = spec.ratio
        self.settings = (spec.samples_per_insert, spec.min_size)  # if these change, so does origin
        self.stored_settings: tuple[float, int] | None = None
        self.origin = Counts(spec.shards)  # the counts when the present ratio began

    def clear(self) -> None:
        shards = len(self.inserted)
        self.inserted, self.sampled, self.origin = [0] * shards, [0] * shards, Counts(shards)

    def set_ratio(self, spec: TableSpec) -> None:
        earlier, self.settings = self.settings, (spec.samples_per_insert, spec.min_size)
        self._ratio = spec.ratio
        if earlier != self.settings:
            self.restart_ratio()

    def restart_ratio(self) -> None:
        """Call this if the counts so far were made under another ratio."""
        self.origin.merge(self.inserted, self.sampled)

    def resume(self) -> None:
        """Call this after a restore."""
        if self.stored_settings is None:  # format 1 doesn't store them, so judge by the counts
            changed = abs(self.lead) > 2 * self._ratio.tolerance
        else:
            changed = self.stored_settings != self.settings
        if changed:
            self.restart_ratio()

    @property
    def credited(self) -> list[int]:
        """The draws that count against the ratio. Inserts from before it count as fully drawn."""
        ratio, origin = self._ratio, self.origin
        if not any(origin.inserted):
            return self.sampled
        since = [max(now - then, 0) for now, then in zip(self.sampled, origin.sampled, strict=True)]
        since[0] += min(round(max(ratio.lead(sum(origin.inserted), 0), 0)), _MAX_CREDIT)
        return since

    @property
    def lead(self) -> float:
        return self._ratio.lead(sum(self.inserted), sum(self.credited))
