"""Races between ways of using one server."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from benchmarks.checks import check_count
from benchmarks.markdown import figure, table
from benchmarks.meter import Meter, Span
from benchmarks.targets import Target
from replay_client import Actor, Learner
from replay_server import Server, Table

BATCH = 256

Turn = Callable[[float], Span]  # works for so many seconds


@dataclass(frozen=True)
class Scale:
    rounds: int = 5
    seconds: float = 0.6
    batches: int = 64  # in a table that is timed
    memory_batches: int = 400


FULL = Scale()


class Bench(NamedTuple):
    actor: Actor
    learner: Learner
    meter: Meter
    scale: Scale

    def repeating(self, work: Callable[[], int]) -> Turn:
        return partial(self.meter.time, work, self.actor.flush)

    def writing(self, name: str, batches: list[dict[str, Any]]) -> Turn:
        cycle = itertools.cycle(batches)

        def write() -> int:
            self.actor.insert_batch(name, next(cycle))
            return BATCH

        def turn(seconds: float) -> Span:
            before = self.actor.info(name).inserted
            span = self.repeating(write)(seconds)
            check_count(before + span.items, self.actor.info(name).inserted)
            return span

        return turn

    def drawing(self, name: str | dict[str, float], size: int = BATCH, **options: Any) -> Turn:
        def turn(seconds: float) -> Span:
            batches: Any = self.learner.batches(name, size, **options)
            with closing(batches):
                return self.repeating(lambda: len(next(batches).keys))(seconds)

        return turn

    def race(self, turns: Mapping[str, Turn]) -> dict[str, list[Span]]:
        """The order alternates, so that a noisy machine treats all alike."""
        spans: dict[str, list[Span]] = {name: [] for name in turns}
        for number in range(self.scale.rounds):
            for name in list(turns)[:: -1 if number % 2 else 1]:
                self.meter.wait_until_idle()
                spans[name].append(turns[name](self.scale.seconds))
        return spans


@contextmanager
def serving(tables: list[Table], scale: Scale, transport: str | None = None) -> Iterator[Bench]:
    with (
        Server(tables) as server,
        Actor(server.address, transport=transport) as actor,
        Learner(server.address, transport=transport) as learner,
    ):
        yield Bench(actor, learner, Meter(), scale)


def _median(spans: list[Span], of: str) -> float:
    return float(statistics.median(getattr(span, of) for span in spans))


def spans_table(title: str, spans: Mapping[str, list[Span]]) -> str:
    columns = {
        "rate": "Items a second",
        "client_us": "Client µs an item",
        "server_us": "Server µs an item",
    }
    rows = ([name, *(figure(_median(spans[name], of)) for of in columns)] for name in spans)
    return table([title, *columns.values()], rows)


def ratio(what: str, spans: Mapping[str, list[Span]], least: float) -> Target:
    """The first entry's rate, over the best of the others'."""
    ours, *others = (_median(each, "rate") for each in spans.values())
    ratio = ours / max(others)
    measured = f"{figure(ratio)} ({figure(ours)}/s and {figure(max(others))}/s)"
    return Target(what, measured, f"at least {least}", ratio >= least)
