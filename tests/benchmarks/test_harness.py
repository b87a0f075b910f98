"""The benchmarks refuse to credit wrong work, and run against the real server."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import checks
from benchmarks.checks import WrongResultError
from benchmarks.studies import crowd
from benchmarks.tapes import vector_tape

TAPE = vector_tape(episodes=3, length=200)
STEPS = np.array([0, 1, 199, 200, 345, 599])


def test_stacks_repeat_the_first_frame_and_end_on_the_last():
    drawn = TAPE.transitions(np.array([201, 399]), frame_stack=4)
    assert np.array_equal(drawn["obs"][0], TAPE.obs[[201, 201, 201, 202]])
    assert np.array_equal(drawn["next_obs"][1], TAPE.obs[398:402])
    assert drawn["terminated"].tolist() == [False, True]


@pytest.mark.parametrize("frame_stack", [1, 4])
@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("obs", lambda column: np.nextafter(column, np.float32(9))),
        ("obs", lambda column: column.astype(np.float64)),
        ("next_obs", lambda column: np.roll(column, 1, axis=0)),
        ("action", np.zeros_like),
        ("reward", lambda column: column + 600),
        ("reward", lambda column: column[:-1]),
        ("terminated", np.zeros_like),
    ],
)
def test_a_wrong_transition_is_caught(field, spoil, frame_stack):
    drawn = TAPE.transitions(STEPS, frame_stack)
    checks.check_transitions(TAPE, drawn, len(STEPS), frame_stack)
    drawn[field] = spoil(drawn[field])
    with pytest.raises(WrongResultError):
        checks.check_transitions(TAPE, drawn, len(STEPS), frame_stack)


def test_a_wrong_sequence_is_caught():
    right = TAPE.sequences(np.array([120]), 80)
    checks.check_sequences(TAPE, right, size=1, frames=81)
    backwards = {**right, "obs": right["obs"][:, ::-1]}
    off_period, across_episodes = (TAPE.sequences(np.array([start]), 80) for start in (1, 160))
    for wrong in (backwards, off_period, across_episodes):
        with pytest.raises(WrongResultError):
            checks.check_sequences(TAPE, wrong, size=1, frames=81)


def test_repeated_batches_lost_steps_and_ignored_updates_are_caught():
    with pytest.raises(WrongResultError, match="distinct"):
        checks.check_variety([TAPE.transitions(STEPS)] * 4)
    checks.check_spread(np.arange(0, 1000, 7), capacity=1000)
    with pytest.raises(WrongResultError, match="tenths"):
        checks.check_spread(np.arange(500), capacity=1000)
    with pytest.raises(WrongResultError, match="arrived"):
        checks.check_count(written=1_000, inserted=999)
    with pytest.raises(WrongResultError, match="no effect"):
        checks.check_favoured(STEPS[:2], itertools.repeat(STEPS))


@pytest.mark.slow
def test_a_tiny_run_writes_its_figures_and_chart(tmp_path):
    workloads = ["vector-steps", "vector-batches", "vector-prioritized"]
    options = "--contenders ours --rounds 2 --seconds 0.05 --steps 10000"
    command = [sys.executable, "-m", "benchmarks", *options.split(), "--out", tmp_path]
    subprocess.run([*command, "--workloads", *workloads], cwd=Path(__file__).parents[2], check=True)

    results = json.loads((tmp_path / "comparison.json").read_text())["results"]
    assert [result["workload"] for result in results] == workloads
    assert all(len(result["spans"]) == 2 and result["rate"] > 0 for result in results)
    assert "| Vector, written step by step |" in (tmp_path / "comparison.md").read_text("utf-8")
    assert "</svg>" in (tmp_path / "comparison.svg").read_text("utf-8")


@pytest.mark.slow
def test_a_crowd_of_waiting_actors_is_let_through_and_a_newcomer_is_served():
    """The study raises unless every actor's step arrives. Its times are not judged here."""
    [report] = crowd.run(actors=1000)
    assert "1,000 actors connected and 500 waiting" in report
    assert "A newcomer" in report
