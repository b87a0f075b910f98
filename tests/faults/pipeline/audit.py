"""Holds the workers' notes against each other, and against the shard's count."""

import collections
import itertools
import json
from dataclasses import dataclass

from tests.faults.pipeline.workers import STAGES


@dataclass
class Audit:
    inserted: int = 0  # groups
    finished: int = 0  # as the shard counts them
    confirmed: int = 0  # this and the rest count a group at a stage
    unconfirmed: int = 0  # its last worker was killed before it could note the answer
    refused: int = 0  # the lease was released, or had lapsed
    lost: int = 0
    doubled: int = 0  # leased again after an ack, or twice as the same delivery
    torn: int = 0  # with other rows than those of the ack that counted

    @property
    def passed(self):
        return 0 < self.inserted == self.finished and not (self.lost or self.doubled or self.torn)


def read_leases(paths):
    """All that was noted of each lease. A kill may have cut a file's last line."""
    leases = collections.defaultdict(dict)
    for path in paths:
        for note in map(json.loads, path.read_text().split("\n")[:-1]):
            leases[note["stamp"]] |= note
    return list(leases.values())


def audit(leases, inserted, finished):
    result, seen = Audit(inserted, finished), collections.defaultdict(list)
    for lease in leases:
        for place, number in enumerate(lease["numbers"]):
            own = {"delivery": lease["deliveries"][place], "came_by": lease["came_by"][place]}
            seen[number, lease["stage"]].append(lease | own)
    for number in range(inserted):
        came_by = 0
        for stage in STAGES:
            tries = sorted(seen.pop((number, stage), []), key=lambda each: each["delivery"])
            if not tries or tries[-1].get("counted") is False:
                result.lost += 1
                break
            result.confirmed += "counted" in tries[-1]
            result.unconfirmed += "counted" not in tries[-1]
            result.refused += sum(each.get("counted") is False for each in tries)
            result.doubled += any(
                earlier.get("counted") or earlier["delivery"] == later["delivery"]
                for earlier, later in itertools.pairwise(tries)
            )
            result.torn += any(not each["whole"] or each["came_by"] != came_by for each in tries)
            came_by = tries[-1]["stamp"]
    result.torn += sum(number not in range(inserted) for number, _ in seen)
    return result
