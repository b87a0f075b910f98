"""Measures this server beside Reverb, cpprb or its release or, with a study's name, by itself.

It exits with status 1 if it misses a target.
"""

import argparse
import itertools
import pkgutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.compare import compare, machine
from benchmarks.report import LABELS
from benchmarks.targets import Target, exit_if_missed, targets_table
from benchmarks.workloads import TABLE_STEPS, WORKLOADS

STUDIES = {
    "memory": "a million Atari steps, tables turning over, and draws from 10 million steps",
    "durability": "the cost of the journal, waits during snapshots, and the speed of a restore",
    "checkpoints": "the waits of draws during a checkpoint, its room, and the time of changes",
    "disk": "a disk table five times a memory limit, beside TorchRL's LazyMemmapStorage",
    "large": "large items over each transport, beside np.take and the released commit",
    "growth": "more shards, actors and steps, larger items, and reading while writing",
    "fields": "ragged items, JPEG pictures, and draws of chosen fields",
    "views": "streams, offsets and mixtures beside the nearest other view",
    "weights": "a shard's memory and an actor's waits, with a small language model's weights",
    "crowd": "the health check and a newcomer, with a thousand actors connected",
    "queues": "queues beside Valkey and Reverb, and with a million groups waiting or passing",
}


def main() -> None:
    options = _parser().parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    exit_if_missed(_study(options.study, options.out) if options.study else _comparison(options))


def _study(name: str, out: Path) -> list[Target]:
    run, targets = pkgutil.resolve_name(f"benchmarks.studies.{name}:run"), []
    with (out / f"{name}.md").open("w", encoding="utf-8") as file:
        for part in itertools.chain([f"{machine()}.\n"], run()):
            if isinstance(part, list):
                targets += part
                part = targets_table(part)
            print(part, flush=True)
            print(part, file=file)
    return targets


def _comparison(options: argparse.Namespace) -> list[Target]:
    interpreters = {"reverb": options.reverb_python, "cpprb": options.cpprb_python}
    report = compare(
        options.workloads,
        options.contenders,
        interpreters,
        options.rounds,
        options.seconds,
        options.steps,
    )
    print(report.markdown())
    (options.out / "comparison.md").write_text(report.markdown(), encoding="utf-8")
    (options.out / "comparison.json").write_text(report.json())
    if report.speeds:
        draw_chart(report, options.out / "comparison.svg")
    return list(report.targets())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("study", nargs="?", choices=STUDIES, help="; ".join(map(": ".join, STUDIES.items())))
    add("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    add = parser.add_argument_group("the comparison").add_argument
    for flag, names, default in (
        ("workloads", list(WORKLOADS), list(WORKLOADS)),
        ("contenders", list(LABELS), ["ours", "remote", "released", "reverb", "cpprb"]),
    ):
        add(
            f"-{flag[0]}",
            f"--{flag}",
            nargs="+",
            choices=names,
            default=default,
            metavar="NAME",
            help="any of %(choices)s (default: %(default)s)",
        )
    add("--rounds", type=_at_least(int, 1), default=7, help="default: %(default)s")
    add("--seconds", type=_at_least(float, 0.01), default=1, help="of a timed span (default: 1)")
    add(
        "--steps",
        type=_at_least(int, 10_000),
        default=TABLE_STEPS,
        help="in a table (default: %(default)s)",
    )
    for peer in ("reverb", "cpprb"):
        add(
            f"--{peer}-python",
            type=Path,
            metavar="PATH",
            help=f"an interpreter that has {peer} and psutil (default: install them in the cache)",
        )
    return parser


def _at_least(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return kind(text)

    return number


if __name__ == "__main__":
    main()
