"""The requests that each sender has had applied, so that one sent again is stored once."""

import collections

from replay_common.errors import InvalidInputError

MAX_SENDERS = 100_000  # past this, the one that has been silent longest is forgotten


class Senders:
    def __init__(self) -> None:
        self.sequences: collections.OrderedDict[int, int] = collections.OrderedDict()
        # The latest gaps in the sequences: a sender, and the numbers before and after the gap.
        self.gaps: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=1000)

    def has_applied(self, sender: int, sequence: int) -> bool:
        """Raises for a request in a gap: it was refused, and the refusal may not have arrived."""
        if not 0 < sequence <= self.sequences.get(sender, 0):
            return False
        if any(who == sender and before < sequence < after for who, before, after in self.gaps):
            raise InvalidInputError(
                "the shard refused them before it restarted, perhaps because its disk was full"
            )
        return True

    def count_applied(self, sender: int, sequence: int, count: int) -> int:
        """Of so many numbers from `sequence` on, how many of the first were applied."""
        if not sequence:
            return 0
        last = self.sequences.get(sender, 0)
        if sequence <= last:
            gaps = (gap for who, *gap in self.gaps if who == sender)
            last = next((before for before, after in gaps if sequence < after), last)
        return min(max(last + 1 - sequence, 0), count)

    def applied(self, sender: int, sequence: int, count: int = 1) -> None:
        """`count` numbers, from `sequence` on."""
        if not sequence:
            return
        if (last := self.sequences.get(sender, 0)) + 1 < sequence:
            self.gaps.append((sender, last, sequence))
        self.sequences[sender] = sequence + count - 1
        self.sequences.move_to_end(sender)
        if len(self.sequences) > MAX_SENDERS:
            self.sequences.popitem(last=False)
