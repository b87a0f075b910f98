"""`replay-server demo`, and the same programs as docker/compose.yaml starts them."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import yaml
from typer.testing import CliRunner

from replay_client import Learner
from replay_server.cli import make_app
from replay_server.demo import EXPERIENCE, VIEW
from replay_server.demo.actor import Step, n_step_errors
from replay_server.demo.network import action_values, errors_and_gradient, initial_parameters
from tests.support import PATIENCE, ROOT, children_of, eventually
from tests.support.command import COMMAND, environment, output, serving

NO_TIME_LIMIT = ("--seconds", "3600")  # Tests count steps, which a busy machine doesn't change.
SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def final_return(printed):
    """None unless the last line reports one. Only a long run can be held to a value."""
    pattern = r"Mean return of 20 greedy CartPole-v1 episodes: ([\d.]+)"
    match = re.fullmatch(pattern, printed.splitlines()[-1])
    return match and float(match[1])


@contextlib.contextmanager
def running(command, variables, **options):
    """A program in a process group of its own, as under a shell."""
    options = PIPES | {"env": environment(variables), "process_group": 0} | options
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    parameters = [array + rng.normal(0, 0.1, array.shape) for array in initial_parameters(rng)]
    obs, actions = rng.normal(size=(9, 4)), rng.integers(2, size=9)
    targets, weights = rng.normal(100, size=9), rng.random(9)

    def loss_after(layer, change):
        moved = [array + change if n == layer else array for n, array in enumerate(parameters)]
        errors = action_values(moved, obs)[np.arange(9), actions] - targets
        return np.mean(weights * errors**2 / 2)

    _, gradient = errors_and_gradient(parameters, obs, actions, targets, weights)
    for layer, array in enumerate(parameters):
        for change in rng.normal(0, 1e-7, (3, *array.shape)):
            difference = (loss_after(layer, change) - loss_after(layer, -change)) / 2
            assert np.sum(gradient[layer] * change) == pytest.approx(difference, rel=1e-4)


def test_first_priorities_stop_at_an_episode_s_end():
    # The three environments go on, terminate at the second step, and are truncated there.
    ones, never, gamma = np.ones(3), np.zeros(3, bool), VIEW.gamma
    steps = [
        Step(5 * ones, ones, never, 10 * ones),
        Step(6 * ones, ones, np.array([False, True, True]), np.array([20, 0, 20])),
        Step(7 * ones, ones, never, 30 * ones),
    ]
    tails = np.array([1 + gamma * 30, 0, 20])
    assert n_step_errors(steps) == pytest.approx(1 + gamma + gamma**2 * tails - 5)


@pytest.mark.slow
def test_a_short_run_uses_every_kind_of_table_on_both_shards():
    flags = ("--steps", 250, "--actors", 2, "--seed", 0, *NO_TIME_LIMIT)
    printed = output("demo", *flags, REPLAY_TLS_CA="not the demo's", PYTHONIOENCODING="ascii")

    for kind in ("prioritized", "episodic", "uniform"):
        row = re.search(rf" {kind} \D+(\d+) \+ (\d+) +(\d+) +(\d+)", printed.replace(",", ""))
        assert all(int(figure) > 0 for figure in row.groups()), printed
    checks = re.findall(r"^ *[\d.]+ +(\d+)(?: +[\d.,]+){5}$", printed, re.MULTILINE)
    assert checks == ["200", "250"]
    assert "after 250 learner steps" in printed
    assert "\x1b" not in printed
    assert final_return(printed) is not None


@pytest.mark.parametrize("flag", ["--seed=-1", "--actors=0", "--seconds=0", "--steps=0"])
def test_a_bad_option_is_refused_by_name(flag):
    result = CliRunner().invoke(make_app(), ["demo", flag])
    assert result.exit_code == 2
    assert flag.split("=")[0] in result.output


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_stops_every_process_and_gives_the_cursor_back():
    screen, terminal = pty.openpty()
    command = [*COMMAND, "demo", "--actors", "2", *NO_TIME_LIMIT]
    with running(command, {"TERM": "xterm", "PYTHONUTF8": 1}, stdout=terminal) as demo:
        os.close(terminal)
        shown = b""
        while b"learner steps" not in shown:
            shown += os.read(screen, 65536)
        children = children_of(demo.pid)
        os.killpg(demo.pid, signal.SIGINT)
        with contextlib.suppress(OSError):  # How Linux says that the last writer has gone.
            while more := os.read(screen, 65536):
                shown += more
        os.close(screen)

        assert (demo.wait(PATIENCE), demo.stderr.read()) == (130, "")
        assert len(children) == 5
        assert not any(child.is_running() for child in children)
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")


@pytest.mark.slow
def test_a_dead_actor_ends_the_demo_with_an_error():
    with running([*COMMAND, "demo", "--actors", "1", *NO_TIME_LIMIT], {}) as demo:
        children = psutil.Process(demo.pid).children
        (actor,) = eventually(
            lambda: [each for each in children() if "replay_server.demo.actor" in each.cmdline()]
        )
        actor.kill()
        _, errors = demo.communicate(timeout=PATIENCE)
    assert (demo.returncode, errors) == (1, "Error: an actor ended with status -9\n")


def variables_of(service, **overrides):
    return SERVICES[service]["environment"] | {"REPLAY_TOKEN": "secret"} | overrides


@pytest.fixture
def compose_server():
    source, target, _ = SERVICES["server"]["volumes"][0].split(":")
    _serve, *flags = SERVICES["server"]["command"]
    flags = [ROOT / "docker" / source if flag == target else flag for flag in flags]
    with serving(*flags, **variables_of("server", REPLAY_PORT=0)) as server:
        yield server


def compose_client(service, server, *flags):
    _python, *arguments = SERVICES[service]["command"]
    variables = variables_of(service, REPLAY_ADDRESS=server.address)
    return running([sys.executable, *arguments, *map(str, flags)], variables)


@pytest.mark.slow
def test_the_compose_file_s_programs_all_end_by_themselves_and_can_run_again(compose_server):
    for _ in range(2):
        with (
            compose_client("actor", compose_server) as actor,
            compose_client("learner", compose_server, "--steps", 400, *NO_TIME_LIMIT) as learner,
        ):
            assert actor.communicate(timeout=PATIENCE) == ("", "")
            learner.terminate()  # As Compose does, once any container has ended.
            printed, errors = learner.communicate(timeout=PATIENCE)
        assert (actor.returncode, learner.returncode, errors) == (0, 0, "")
        assert final_return(printed) is not None

    with Learner(compose_server.address, token="secret") as client:
        assert client.info(EXPERIENCE).inserted > 2 * 400 * 30  # A step draws 128, at 4 for each


@pytest.mark.slow
def test_the_time_limit_holds_with_no_actors(compose_server):
    with compose_client("learner", compose_server, "--seconds", 1) as learner:
        printed, errors = learner.communicate(timeout=PATIENCE)
    assert (learner.returncode, errors) == (0, "")
    assert "unsolved, after 0 learner steps" in printed


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_learns_cartpole():
    # A seed doesn't fix the order in which processes run, so a rare poor run gets another try.
    returns = []
    for seed in range(3):
        command = [*COMMAND, "demo", f"--seed={seed}", "--steps=8000", *NO_TIME_LIMIT]
        with running(command, {}) as demo:
            printed, errors = demo.communicate()
        assert (demo.returncode, errors) == (0, "")
        returns.append(final_return(printed))
        if returns[-1] >= 475:
            break
    assert max(returns) >= 475
