"""Runs the workloads on this server and its peers."""

import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.peers import (
    KEEP_FREED_MEMORY,
    REQUIREMENTS,
    CannotRunError,
    python_for,
    released_python,
)
from benchmarks.race import OURS, Result, race
from benchmarks.report import LABELS, Report
from benchmarks.tapes import TAPES
from benchmarks.trial import Entry
from benchmarks.workloads import WORKLOADS, Workload

# Step by step the peers take too long to fill a million, and cpprb needs 35 GB for as many stacks.
SMALL_TABLE = 100_000


def compare(
    workloads: Sequence[str],
    contenders: Sequence[str],
    interpreters: Mapping[str, Path | None],
    rounds: int,
    seconds: float,
    steps: int,
) -> Report:
    pythons, skipped = {}, {}
    for name in contenders:
        try:
            if name in REQUIREMENTS:
                pythons[name] = python_for(name, interpreters.get(name))
            else:
                pythons[name] = released_python() if name == "released" else OURS[name]
        except CannotRunError as error:
            skipped[name] = str(error)
    for tape in {WORKLOADS[name].tape for name in workloads}:
        TAPES[tape]()  # records it now, since the peers' environments cannot
    tuned = {
        who: [*KEEP_FREED_MEMORY, *python] if who in REQUIREMENTS else python
        for who, python in pythons.items()
    }

    results = {}
    for name in workloads:
        workload = WORKLOADS[name]
        entries = [
            Entry(who, workload, _table_size(who, workload, steps))
            for who in pythons
            if not (who == "cpprb" and workload.sequences)
            and not (who == "remote" and workload.job == "memory")
        ]
        if entries:
            print(f"Measuring {name}", file=sys.stderr)
            if workload.job == "memory":
                raced = race(entries, 0, seconds, pythons)
            else:
                raced = race(entries, rounds, seconds, tuned)
            results[name] = {result.entry.contender: result for result in raced}
    return Report(results, list(_notes(results, rounds, seconds)), skipped)


def machine() -> str:
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    processor = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores of {processor}, Python {platform.python_version()}"


def _table_size(contender: str, workload: Workload, steps: int) -> int:
    hard_for_cpprb = workload.tape == "atari" or workload.job == "write_steps"
    # A server's fixed memory must be spread over as many steps as ours is.
    hard_for_reverb = workload.job != "memory"
    small = (contender == "reverb" and hard_for_reverb) or (contender == "cpprb" and hard_for_cpprb)
    return min(steps, SMALL_TABLE) if small else steps


def _notes(results: dict[str, dict[str, Result]], rounds: int, seconds: float) -> Iterator[str]:
    everything = [result for row in results.values() for result in row.values()]
    versions = {result.entry.contender: result.setup.version for result in everything}
    yield f"{machine()}; " + ", ".join(f"{LABELS[who]} {v}" for who, v in versions.items()) + "."
    yield (
        f"Rates are medians of {rounds} alternating rounds of {seconds:g} s on full tables. "
        "Memory is the growth of resident size over one filling of a prioritized table, with one "
        "view in use."
    )
    if len({result.entry.steps for result in everything}) > 1:
        yield (
            f"For speed, Reverb's tables hold only {SMALL_TABLE:,} steps, which is in its favour. "
            "So do cpprb's for Atari and for single steps."
        )
    if "reverb" in versions:
        yield (
            "Reverb has no batch insert and always prefetches, so those rows repeat its others. "
            "Sequences start at every 40th step, where its chunks do, and it delivers 80 frames "
            "to our 81. For speed, both peers' allocators are told to keep freed memory. For "
            "memory, Reverb has chunks of 40 steps, which took less than chunks of 16."
        )
    waited = [result for row in results.values() if len(row) > 1 for result in row.values()]
    if idle := [result.idle_cores for result in waited if result.idle]:
        yield f"While it waited for its turn, no contender used over {max(idle):.1%} of a core."
