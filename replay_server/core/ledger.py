"""What every shard has inserted and drawn, for holding a ratio over the cluster."""

from collections.abc import Sequence

from replay_client.data.spec import TableSpec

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
        self._spec = spec
        self.ratio = (spec.samples_per_insert, spec.min_size)
        self.origin = Counts(spec.shards)  # as they stood when this ratio began

    def restart_ratio(self) -> None:
        """Call this if the counts so far were made under another ratio."""
        self.origin.merge(self.inserted, self.sampled)

    @property
    def credited(self) -> list[int]:
        """The draws that the ratio counts: those since it began, and what it asks for before."""
        spec, origin = self._spec, self.origin
        if not any(origin.inserted):
            return self.sampled
        since = [max(now - then, 0) for now, then in zip(self.sampled, origin.sampled, strict=True)]
        before = max(sum(origin.inserted) - spec.min_size, 0) * spec.samples_per_insert
        since[0] += min(round(before), _MAX_CREDIT)
        return since

    @property
    def lead(self) -> float:
        return self._spec.lead(sum(self.inserted), sum(self.credited))
