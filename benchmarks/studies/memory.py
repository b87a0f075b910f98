"""How much memory a table takes, whether that holds, and what its size does to draws."""

from collections.abc import Iterator

from benchmarks.markdown import figure
from benchmarks.race import race
from benchmarks.studies import Part
from benchmarks.targets import Target
from benchmarks.trial import Entry, Trial
from benchmarks.workloads import WORKLOADS

TURNOVERS = 10


def run() -> Iterator[Part]:
    yield [
        _million_atari_steps(),
        _turnover("atari", 200_000),
        _turnover("vector", 1_000_000),
        _draws_by_size("vector-uniform"),
        _draws_by_size("vector-prioritized"),
    ]


def _million_atari_steps() -> Target:
    workload = WORKLOADS["atari-memory"]
    [result] = race([Entry("ours", workload, 1_000_000)], rounds=0, seconds=0)
    megabytes, most = result.setup.bytes_per_step, workload.must_reach
    measured = f"{figure(megabytes)} MB"
    return Target("A million Atari steps", measured, f"at most {most} MB", megabytes <= most)


def _turnover(tape: str, steps: int) -> Target:
    trial = Trial(Entry("ours", WORKLOADS[f"{tape}-memory"], steps))
    with trial.contender.resources:
        trial.prepare()
        sizes = [trial.meter.resident_bytes() / 1e6]
        for _ in range(TURNOVERS):
            trial.contender.fill()
            trial.span(0.1)
            sizes.append(trial.meter.resident_bytes() / 1e6)
    return Target(
        f"Resident size with {steps:,} {tape} steps, then after each of {TURNOVERS} turnovers",
        ", ".join(map(figure, sizes)) + " MB",
        "never 10% above the first",
        max(sizes) <= 1.1 * sizes[0],
    )


def _draws_by_size(name: str) -> Target:
    workload = WORKLOADS[name]
    small, large = race([Entry("ours", workload, 10**power) for power in (6, 7)], 5, 1)
    cost = small.rate / large.rate
    return Target(
        f"{workload.title}: time from 10 million steps over time from 1 million",
        f"{figure(cost)} ({figure(large.rate)}/s and {figure(small.rate)}/s)",
        "at most 2",
        cost <= 2,
    )
