"""The study of queues raises on wrong data. Its figures are noise at this scale."""

import sys
from dataclasses import replace

import pytest

from benchmarks.checks import WrongResultError
from benchmarks.queues.cargo import ROLLOUTS, UNROLLS
from benchmarks.queues.carrier import Trial
from benchmarks.studies import queues

TINY = queues.Scale(rounds=1, seconds=0.02, takes=5, few=10, many=2_000)
SHORT_ROLLOUTS = replace(ROLLOUTS, fields={"tokens": ("int32", (8, 10))})


class Faulty:
    settings = ({"takes": 1},)

    def __init__(self, fault):
        self.fault = fault

    def carry(self, groups, setting):
        pool = UNROLLS.pool()
        numbers = self.fault([int(group["reward"][0]) for group in groups])
        yield {name: column[numbers] for name, column in pool.items()}


@pytest.mark.parametrize("fault", [lambda n: n[::-1], lambda n: n[1:], lambda n: [n[0], *n[:-1]]])
def test_groups_out_of_order_lost_or_repeated_are_caught(fault):
    assert Trial(UNROLLS, Faulty(list)).span(0).items == 32
    with pytest.raises(WrongResultError, match="once each and in order"):
        Trial(UNROLLS, Faulty(fault)).span(0)


def test_a_missing_valkey_is_a_miss_that_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(queues, "CACHE", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    [[target]] = queues.run(TINY, ["rollouts"])
    assert not target.met
    assert "micromamba create" in target.measured


@pytest.mark.slow
@pytest.mark.parametrize("cargo", [SHORT_ROLLOUTS, UNROLLS], ids=lambda cargo: cargo.unit)
def test_our_side_of_a_race_carries_its_cargo(cargo):
    [[span]] = queues.race(cargo, {"ours": [sys.executable]}, TINY).values()
    assert span.items >= cargo.take * cargo.rows


@pytest.mark.slow
@pytest.mark.parametrize(("part", "cases"), [("backlog", 6), ("turnover", 4)])
def test_a_tiny_part_judges_every_case(part, cases):
    _, targets = queues.run(TINY, [part])
    assert len({target.what for target in targets}) == cases
