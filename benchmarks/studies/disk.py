"""A disk table five times a memory limit, beside TorchRL's LazyMemmapStorage under the same one.

It needs the right to make control groups, and 11 GB in the temporary directory: set TMPDIR to pick
a disk.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.cgroups import memory_cap
from benchmarks.disk.contender import BATCH, ITEM_BYTES
from benchmarks.markdown import figure, table
from benchmarks.meter import Span
from benchmarks.peers import python_for
from benchmarks.studies import Part
from benchmarks.studies.racing import Scale, ratio, spans_table
from benchmarks.targets import Target
from scripts.released import ROOT

LIMIT, TIMES, TURNOVERS, PREFETCH = 1 << 30, 5, 3, 2
FULL = Scale(rounds=5, seconds=4)
_JOIN = 'echo $$ > "$0" && exec "$@"'  # the group first, so that all of its memory counts

Call = Callable[..., Any]


def run(limit: int = LIMIT, scale: Scale = FULL) -> Iterator[Part]:
    capacity, their_python = TIMES * limit // ITEM_BYTES, python_for("torchrl", None)
    with _contender([sys.executable], "ours", limit, capacity) as ours:
        yield from _turnovers(ours, capacity)
        with _contender(their_python, "torchrl", limit, capacity) as theirs:
            theirs("write", capacity)
            yield from _draws(ours, theirs, scale)


def _turnovers(ours: Call, capacity: int) -> Iterator[Part]:
    laps = [(ours("write", capacity), *ours("sizes")) for _ in range(1 + TURNOVERS)]
    held = capacity * ITEM_BYTES
    header = [f"Writing {figure(held / 1e9)} GB", "MB a second", "Resident MB", "Files, GB"]
    rows = [
        [f"Lap {lap}", figure(held / 1e6 / seconds), figure(resident / 1e6), figure(files / 1e9)]
        for lap, (seconds, resident, files, _) in enumerate(laps, 1)
    ]
    yield table(header, rows)
    _, resident, files, written = zip(*laps, strict=True)
    yield [
        _at_most(
            "Resident memory in the last lap, over the first", resident[-1] / resident[0], 1.2
        ),
        _at_most("The files at their largest, over the items", max(files) / held, 1.1),
        _at_most("Bytes written, over the items'", written[-1] / (held * len(laps)), 1.05),
        _at_most("Seconds to restart", ours("restart"), 5),
    ]


def _draws(ours: Call, theirs: Call, scale: Scale) -> Iterator[Part]:
    turns = {
        "learner.batches": (ours, PREFETCH),
        "learner.sample": (ours, 0),
        "TorchRL's sample": (theirs, 0),
        f"TorchRL's storage on {PREFETCH} threads": (theirs, PREFETCH),
    }
    spans: dict[str, list[Span]] = {name: [] for name in turns}
    for number in range(scale.rounds):
        for name, (call, prefetch) in list(turns.items())[:: -1 if number % 2 else 1]:
            spans[name].append(Span(**call("draw", prefetch, scale.seconds)))
    yield spans_table(f"Random draws of {BATCH} items of {ITEM_BYTES // 1000} kB", spans)
    del spans["learner.sample"]
    yield [ratio("learner.batches from a disk table, over TorchRL at its best", spans, 1)]


def _at_most(what: str, measured: float, most: float) -> Target:
    return Target(what, figure(measured), f"at most {most}", measured <= most)


@contextlib.contextmanager
def _contender(python: list[str], name: str, limit: int, capacity: int) -> Iterator[Call]:
    """Gives a function that calls a method of its `Contender`."""
    with tempfile.TemporaryDirectory() as folder, memory_cap(limit) as members:
        command = ["sh", "-c", _JOIN, str(members), *python, "-m", f"benchmarks.disk.{name}"]
        with subprocess.Popen(
            [*command, folder, str(capacity)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            text=True,
        ) as process:

            def call(*words: object) -> Any:
                assert process.stdin and process.stdout
                print(json.dumps(words), file=process.stdin, flush=True)
                if not (answer := process.stdout.readline()):
                    raise RuntimeError(f"{name} ended with status {process.wait()} in {words}")
                return json.loads(answer)

            yield call
