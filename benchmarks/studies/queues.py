"""Queues beside Valkey and Reverb, and with a million groups waiting or passing through."""

import argparse
import os
import shutil
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from benchmarks.markdown import figure, table
from benchmarks.meter import Span
from benchmarks.peers import KEEP_FREED_MEMORY, CannotRunError, python_for
from benchmarks.queues.backlog import Backlog
from benchmarks.queues.cargo import ROLLOUTS, UNROLLS, Cargo
from benchmarks.queues.remote import remote_trial
from benchmarks.queues.turnover import turn_over
from benchmarks.studies import Part
from benchmarks.tapes import CACHE
from benchmarks.targets import Target, exit_if_missed, targets_table

LEAST_OVER_PEER = {"valkey": 1, "reverb": 2}
MOST_WITH_BACKLOG = 1.5
MOST_GROWTH = {"Memory": 1.1, "Disk": 1.25}  # the disk's peak depends on when a snapshot ends


@dataclass(frozen=True)
class Scale:
    rounds: int = 5
    seconds: float = 1.0
    takes: int = 150  # in a round, from a backlog
    few: int = 1_000
    many: int = 1_000_000


SMALL = Scale(rounds=2, seconds=0.2, takes=50, many=20_000)


def race(cargo: Cargo, pythons: Mapping[str, Sequence[str]], scale: Scale) -> dict[str, list[Span]]:
    """Each contender's spans, under its name and the settings that were fastest."""
    with ExitStack() as stack:
        calls = {}
        for name, python in pythons.items():
            call = stack.enter_context(remote_trial(name, cargo, python))
            label, setting = call("prepare", scale.seconds / 2)
            calls[f"{label} ({', '.join(f'{k}={v}' for k, v in setting.items())})"] = call
        turns = {label: partial(call, "span", scale.seconds) for label, call in calls.items()}
        spans = _alternate(turns, scale.rounds)
        for call in calls.values():
            call("finish")
    return spans


def _beside(peer: str, cargo: Cargo, scale: Scale) -> Iterator[Part]:
    least = LEAST_OVER_PEER[peer]
    what, wanted = f"{cargo.title}, over {peer.title()}", f"at least {least}"
    try:
        server = _valkey_on_path() if peer == "valkey" else []
        python = [*server, *KEEP_FREED_MEMORY, *python_for(peer, None)]
    except CannotRunError as error:
        yield [Target(what, f"{peer.title()} cannot run: {error}", wanted, False)]
        return
    pythons = {"ours": [*KEEP_FREED_MEMORY, sys.executable], peer: python}
    if peer == "valkey":
        pythons["plain_valkey"] = [*server, *python_for(peer, None)]
    spans = race(cargo, pythons, scale)
    yield _spans_table(cargo.title, cargo.unit, spans)
    ours, *peers = (_median(each, "rate") for each in spans.values())
    yield [
        Target(
            what + how,
            f"{figure(ours / theirs)} ({figure(ours)}/s and {figure(theirs)}/s)",
            wanted,
            ours >= least * theirs,
        )
        for how, theirs in zip((" at its best", " with its defaults"), peers, strict=False)
    ]


def _valkey_on_path() -> list[str]:
    home = CACHE / "valkey-server"
    path = f"{home / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    if not shutil.which("valkey-server", path=path):
        raise CannotRunError(
            "put valkey-server on the PATH, or run "
            f"`micromamba create -p {home} -c conda-forge valkey-server`"
        )
    return ["env", f"PATH={path}"]


def _backlog(scale: Scale) -> Iterator[Part]:
    spans, targets, sizes = {}, [], (scale.few, scale.many)
    for order in ("fifo", "lifo", "priority"):
        with ExitStack() as stack:
            queues = {size: Backlog(order, size, stack) for size in sizes}
            for case, by_version in ((order, False), (f"{order} with `min_version`", True)):
                turns = {
                    f"{case}, {size:,} waiting": partial(queue.span, scale.takes, by_version)
                    for size, queue in queues.items()
                }
                spans.update(pair := _alternate(turns, scale.rounds))
                few, many = (1e6 / _median(each, "rate") for each in pair.values())
                targets.append(
                    Target(
                        f"A take and its ack, {scale.many:,} waiting over {scale.few:,}: {case}",
                        f"{figure(many / few)} ({figure(many)} µs and {figure(few)} µs)",
                        f"at most {MOST_WITH_BACKLOG}",
                        many <= MOST_WITH_BACKLOG * few,
                    )
                )
    yield _spans_table("One group, taken and acknowledged", "take", spans)
    yield targets


def _turnover(scale: Scale) -> Iterator[Part]:
    spans, targets = {}, []
    for case, hold_one in (("all finished", False), ("one leased all along", True)):
        span, usage = turn_over(scale.many, hold_one)
        spans[case] = [span]
        for name, sizes in usage.items():
            early, late = sizes[: len(sizes) // 2].max(), sizes[len(sizes) // 2 :].max()
            targets.append(
                Target(
                    f"{name} over {scale.many:,} groups, second half's peak over first's: {case}",
                    f"{figure(late / early)} ({figure(late / 1e6)} and {figure(early / 1e6)} MB)",
                    f"at most {MOST_GROWTH[name]}",
                    bool(late <= MOST_GROWTH[name] * early),
                )
            )
    yield _spans_table("Passing through, with the journal", "group", spans)
    yield targets


PARTS: dict[str, Callable[[Scale], Iterator[Part]]] = {
    "rollouts": partial(_beside, "valkey", ROLLOUTS),
    "unrolls": partial(_beside, "reverb", UNROLLS),
    "backlog": _backlog,
    "turnover": _turnover,
}


def run(scale: Scale = Scale(), parts: Iterable[str] = PARTS) -> Iterator[Part]:
    for name in parts:
        yield from PARTS[name](scale)


def _alternate(turns: Mapping[str, Callable[[], Span]], rounds: int) -> dict[str, list[Span]]:
    spans: dict[str, list[Span]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in list(turns)[:: -1 if number % 2 else 1]:
            spans[name].append(turns[name]())
    return spans


def _median(spans: list[Span], of: str) -> float:
    return float(statistics.median(getattr(span, of) for span in spans))


def _spans_table(title: str, unit: str, spans: Mapping[str, list[Span]]) -> str:
    columns = {
        "rate": f"{unit.title()}s a second",
        "client_us": "Client µs each",
        "server_us": "Server µs each",
    }
    rows = ([name, *(figure(_median(spans[name], of)) for of in columns)] for name in spans)
    return table([title, *columns.values()], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.queues", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--small", action="store_true", help="a quick run, not judged")
    options, targets = parser.parse_args(), []
    for part in run(SMALL if options.small else Scale(), options.parts):
        if isinstance(part, list):
            targets += part
        print(targets_table(part) if isinstance(part, list) else part, flush=True)
    if not options.small:
        exit_if_missed(targets)


if __name__ == "__main__":
    main()
