"""The comparison as Markdown and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from benchmarks.markdown import figure, table
from benchmarks.race import Result
from benchmarks.targets import Target, targets_table
from benchmarks.workloads import LEEWAY, TABLE_STEPS, WORKLOADS, Workload
from scripts.released import COMMIT

LABELS = {
    "ours": "replay-server",
    "remote": "replay-server over gRPC",
    "reverb": "Reverb",
    "cpprb": "cpprb (in-process)",
    "released": f"replay-server at {COMMIT}",
}


@dataclass(frozen=True)
class Report:
    results: dict[str, dict[str, Result]]  # by workload, then contender
    notes: list[str]
    skipped: dict[str, str]  # why, by contender

    @property
    def contenders(self) -> list[str]:
        return [name for name in LABELS if any(name in row for row in self.results.values())]

    @property
    def speeds(self) -> dict[str, dict[str, Result]]:
        return {name: row for name, row in self.results.items() if WORKLOADS[name].job != "memory"}

    def targets(self) -> Iterator[Target]:
        for who, why in self.skipped.items():
            yield Target(f"A race with {LABELS[who]}", f"none, since {why}", "a race", False)
        for name, row in self.results.items():
            if "ours" in row:
                judge = _speed_targets if name in self.speeds else _memory_targets
                yield from judge(WORKLOADS[name], row)
            if {"remote", "released"} <= row.keys() and name in self.speeds:
                ratio, least = row["remote"].rate / row["released"].rate, 1 - LEEWAY
                what = f"{WORKLOADS[name].title}, over gRPC, against {LABELS['released']}"
                yield Target(what, _times(ratio), f"at least {_times(least)}", ratio >= least)

    def markdown(self) -> str:
        labels = [LABELS[name] for name in self.contenders]
        tables = [
            (["Items a second", *labels], self._rates()),
            (["Bytes of memory", *labels], self._memory()),
            (
                [
                    *("Workload", "Contender", "Table's steps", "Slowest to fastest round"),
                    *("Client µs an item", "Server µs an item", "Setting"),
                ],
                self._details(),
            ),
        ]
        parts = [table(header, rows) for header, lazy in tables if (rows := list(lazy))]
        parts.append("".join(f"- {note}\n" for note in self.notes))
        if targets := list(self.targets()):
            parts.append(targets_table(targets))
        return "\n".join(parts)

    def json(self) -> str:
        results = [
            {"workload": name, **asdict(result), **_medians(result)}
            for name, row in self.results.items()
            for result in row.values()
        ]
        return json.dumps({"notes": self.notes, "results": results}, indent=1)

    def _rates(self) -> Iterator[list[str]]:
        for name, row in self.speeds.items():
            yield self._line(name, {who: result.rate for who, result in row.items()})

    def _memory(self) -> Iterator[list[str]]:
        for name, row in self.results.items():
            if name not in self.speeds:
                yield self._line(name, {who: row[who].setup.bytes_per_step for who in row})

    def _line(self, workload: str, figures: dict[str, float]) -> list[str]:
        cells = [figure(figures[who]) if who in figures else "" for who in self.contenders]
        return [WORKLOADS[workload].title, *cells]

    def _details(self) -> Iterator[list[str]]:
        for name, row in self.speeds.items():
            for who, result in row.items():
                yield [
                    WORKLOADS[name].title,
                    LABELS[who],
                    f"{result.entry.steps:,}",
                    f"{figure(min(result.rates))} to {figure(max(result.rates))}",
                    figure(result.client_us),
                    "" if who == "cpprb" else figure(result.server_us),
                    ", ".join(f"{key}={value}" for key, value in result.setup.setting.items()),
                ]


def _speed_targets(workload: Workload, row: dict[str, Result]) -> Iterator[Target]:
    ours = row["ours"]
    bars = {
        "reverb": (workload.must_reach, workload.goal),
        "cpprb": workload.cpprb_targets,
        "released": (1 - LEEWAY, 1),
    }
    for who, bar in bars.items():
        if bar and who in row:
            (least, goal), ratio = bar, ours.rate / row[who].rate
            cost = ours.cpu_us / row[who].cpu_us
            yield Target(
                f"{workload.title}, against {LABELS[who]}",
                f"{_times(ratio)} the rate, {_times(cost)} the CPU time an item",
                f"at least {_times(least)} the rate (goal: {_times(goal)})",
                ratio >= least,
            )


def _memory_targets(workload: Workload, row: dict[str, Result]) -> Iterator[Target]:
    what, size = f"{workload.title}, in memory", row["ours"].setup.bytes_per_step
    if row["ours"].entry.steps >= TABLE_STEPS:
        wanted = f"at most {figure(workload.must_reach)} (goal: {figure(workload.goal)})"
        yield Target(what, f"{figure(size)} bytes", wanted, size <= workload.must_reach)
    if "released" in row:
        ratio, most = size / row["released"].setup.bytes_per_step, 1 + LEEWAY
        what = f"{what}, against {LABELS['released']}"
        yield Target(what, _times(ratio), f"at most {_times(most)}", ratio <= most)


def _times(ratio: float) -> str:
    return figure(ratio) + "\N{MULTIPLICATION SIGN}"


def _medians(result: Result) -> dict[str, float]:
    names = ("rate", "client_us", "server_us", "idle_cores") if result.spans else ()
    return {name: getattr(result, name) for name in names}
