"""The benchmarks refuse to credit wrong work, and run against the real server."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import checks
from benchmarks.checks import WrongResultError
from benchmarks.meter import Span
from benchmarks.race import Result
from benchmarks.report import LABELS, Report
from benchmarks.studies import crowd, fields, views, weights
from benchmarks.tapes import vector_tape
from benchmarks.targets import Target
from benchmarks.trial import Entry, Setup
from benchmarks.workloads import TABLE_STEPS, WORKLOADS
from tests.support import ROOT, assert_names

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


def test_tokens_with_another_rollouts_log_probabilities_are_caught():
    written = fields._rollouts(np.random.default_rng(0), np.array([3, 3, 5]))
    fields._check_rollouts(written, [written])
    with pytest.raises(WrongResultError, match="2 of the drawn"):
        fields._check_rollouts(written | {"logprobs": written["logprobs"][::-1]}, [written])


def result(contender, workload, rates=(), bytes_per_step=0):
    entry = Entry(contender, WORKLOADS[workload], TABLE_STEPS)
    spans = [Span(rate, seconds=1, client_cpu=1, server_cpu=1) for rate in rates]
    return Result(entry, Setup("1", {}, bytes_per_step), spans, idle=spans)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on given results, and returns its complaint."""

    def run(results, skipped=()):
        report = Report(results, [], dict(skipped))
        monkeypatch.setattr(command, "compare", lambda *_: report)
        monkeypatch.setattr(command, "draw_chart", lambda *_: None)
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--out", str(tmp_path)])
        try:
            command.main()
        except SystemExit as ending:
            return ending.code

    return run


@pytest.mark.parametrize("rival", ["reverb", "cpprb", "released"])
def test_a_median_below_its_target_fails_the_run_by_name(bench, rival):
    name = "vector-prioritized"
    workload = WORKLOADS[name]
    least = {"reverb": workload.must_reach, "cpprb": workload.cpprb_targets[0], "released": 0.9}

    def race(median):
        ours = result("ours", name, [1, median, 10**9])
        return bench({name: {"ours": ours, rival: result(rival, name, [1000] * 3)}})

    assert race(1000 * least[rival] + 1) is None
    assert_names(race(1000 * least[rival] - 1), workload.title, LABELS[rival])


def test_too_much_memory_fails_the_run_by_name(bench):
    name = "atari-memory"
    most = WORKLOADS[name].must_reach

    def race(**sizes):
        return bench({name: {who: result(who, name, (), size) for who, size in sizes.items()}})

    assert race(ours=most) is race(ours=109, released=100) is None
    assert_names(race(ours=most + 1), "Atari step", most + 1)
    assert_names(race(ours=111, released=100), "Atari step", LABELS["released"])


def test_a_peer_that_cannot_run_fails_the_run(bench):
    assert_names(bench({}, {"reverb": "it needs Python 3.11"}), "Reverb", "Python 3.11")


def test_a_study_names_only_its_misses(monkeypatch, tmp_path):
    targets = [Target("Speed", "3", "at least 2", True), Target("Wait", "9", "at most 5", False)]
    monkeypatch.setattr(crowd, "run", lambda: ["Some text", targets])
    monkeypatch.setattr(sys, "argv", ["benchmarks", "crowd", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"^Missed: Wait: 9; wanted at most 5$"):
        command.main()
    assert "| Wait | 9 | at most 5 | **fail** |" in (tmp_path / "crowd.md").read_text("utf-8")


@pytest.mark.slow
def test_a_tiny_race_with_the_released_commit_writes_its_figures_and_chart(tmp_path):
    workloads = ["vector-steps", "vector-prioritized"]
    options = "--contenders ours remote released --rounds 2 --seconds 0.05 --steps 10000"
    line = [sys.executable, "-m", "benchmarks", *options.split(), "--out", tmp_path]
    done = subprocess.run([*line, "-w", *workloads], cwd=ROOT, capture_output=True, text=True)
    # Spans this short are noise, so the run may end either way, but must say which.
    assert done.returncode == ("**fail**" in done.stdout) == ("Missed" in done.stderr), done.stderr

    results = json.loads((tmp_path / "comparison.json").read_text())["results"]
    raced = [(result["workload"], result["entry"]["contender"]) for result in results]
    assert raced == list(itertools.product(workloads, ["ours", "remote", "released"]))
    assert all(len(result["spans"]) == 2 and result["rate"] > 0 for result in results)
    assert "| Vector, written step by step |" in (tmp_path / "comparison.md").read_text("utf-8")
    assert "</svg>" in (tmp_path / "comparison.svg").read_text("utf-8")


@pytest.mark.slow
def test_a_crowd_of_waiting_actors_is_let_through_and_a_newcomer_is_served():
    """The study raises unless every actor's step arrives. Its times are not judged here."""
    [[health, newcomer]] = crowd.run(actors=200)
    assert "200 actors connected and 100 waiting" in health.what
    assert "A newcomer" in newcomer.what


@pytest.mark.slow
def test_a_tiny_study_of_weights_fetches_what_it_published_in_every_case():
    """The study raises on wrong data. Its figures are noise at this scale."""
    _, targets, calls = weights.run(width=6)
    assert len(targets) == 5
    assert "nothing new" in calls


@pytest.mark.slow
def test_a_tiny_study_of_fields_draws_what_it_wrote_and_judges_every_row():
    """The study raises on wrong data. Its figures are noise at this scale."""
    parts = fields.run(fields.Scale(rounds=1, seconds=0.01, batches=2, memory_batches=2))
    wanted = [target.wanted for part in parts if isinstance(part, list) for target in part]
    assert wanted == [*["at least 0.7"] * 2, "at most 1.15", "at least 1.2", "at least 0.8"]


@pytest.mark.slow
def test_a_tiny_study_of_views_draws_what_it_wrote_and_judges_every_row():
    parts = views.run(fields.Scale(rounds=1, seconds=0.01, batches=4))
    assert sum(len(part) for part in parts if isinstance(part, list)) == 11
