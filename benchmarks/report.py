"""The comparison as Markdown and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from benchmarks.markdown import figure, table, verdict
from benchmarks.race import Result
from benchmarks.workloads import WORKLOADS

LABELS = {"ours": "replay-server", "reverb": "Reverb", "cpprb": "cpprb (in-process)"}
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Report:
    results: dict[str, dict[str, Result]]  # by workload, then contender
    notes: list[str]

    @property
    def contenders(self) -> list[str]:
        return [name for name in LABELS if any(name in row for row in self.results.values())]

    @property
    def speeds(self) -> dict[str, dict[str, Result]]:
        return {name: row for name, row in self.results.items() if WORKLOADS[name].job != "memory"}

    def markdown(self) -> str:
        labels = [LABELS[name] for name in self.contenders]
        targets = ["Must reach", "Goal", "Result"]
        tables = [
            (["Items a second", *labels, "Ratio", *targets], self._rates()),
            (["Bytes of memory", *labels, *targets], self._memory()),
            (
                [
                    *("Workload", "Contender", "Table's steps", "Slowest to fastest round"),
                    *("Client µs an item", "Server µs an item", "Setting"),
                ],
                self._details(),
            ),
        ]
        parts = [table(header, rows) for header, lazy in tables if (rows := list(lazy))]
        return "\n".join([*parts, "".join(f"- {note}\n" for note in self.notes)])

    def json(self) -> str:
        results = [
            {"workload": name, **asdict(result), **_medians(result)}
            for name, row in self.results.items()
            for result in row.values()
        ]
        return json.dumps({"notes": self.notes, "results": results}, indent=1)

    def _rates(self) -> Iterator[list[str]]:
        for name, row in self.speeds.items():
            workload = WORKLOADS[name]
            rates = [figure(row[who].rate) if who in row else "" for who in self.contenders]
            targets = workload.must_reach, workload.goal
            yield [workload.title, *rates, *_against(row, "reverb", *targets)]
            if workload.cpprb_targets and "cpprb" in row:
                against = _against(row, "cpprb", *workload.cpprb_targets)
                yield ["The same, against cpprb", *rates, *against]

    def _memory(self) -> Iterator[list[str]]:
        for name, row in self.results.items():
            if name not in self.speeds:
                workload = WORKLOADS[name]
                sizes = {who: result.setup.bytes_per_step for who, result in row.items()}
                ours = sizes.get("ours")
                yield [
                    workload.title,
                    *(figure(sizes[who]) if who in sizes else "" for who in self.contenders),
                    figure(workload.must_reach),
                    figure(workload.goal),
                    _grade(ours <= workload.must_reach, ours <= workload.goal) if ours else "",
                ]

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


def _against(row: dict[str, Result], peer: str, must_reach: float, goal: float) -> list[str]:
    targets = [figure(must_reach) + TIMES, figure(goal) + TIMES]
    if not {"ours", peer} <= row.keys():
        return ["", *targets, ""]
    ratio = row["ours"].rate / row[peer].rate
    return [figure(ratio) + TIMES, *targets, _grade(ratio >= must_reach, ratio >= goal)]


def _grade(passed: bool, met_goal: bool) -> str:
    return "pass, goal met" if met_goal else verdict(passed)


def _medians(result: Result) -> dict[str, float]:
    names = ("rate", "client_us", "server_us", "idle_cores") if result.spans else ()
    return {name: getattr(result, name) for name in names}
