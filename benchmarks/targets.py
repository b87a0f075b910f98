"""What a measurement must reach, and the end of a run that falls short."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.markdown import table


class Target(NamedTuple):
    what: str
    measured: str
    wanted: str
    met: bool


def targets_table(targets: Iterable[Target]) -> str:
    rows = ([*cells, "pass" if met else "**fail**"] for *cells, met in targets)
    return table(["What", "Measured", "Target", "Result"], rows)


def exit_if_missed(targets: Iterable[Target]) -> None:
    misses = [each for each in targets if not each.met]
    if misses:
        sys.exit("\n".join(f"Missed: {m.what}: {m.measured}; wanted {m.wanted}" for m in misses))
