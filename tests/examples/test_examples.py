"""Each example runs briefly as a user would run it, and its use of the server is checked."""

import sys
import tomllib

import numpy as np
import pytest

from replay_client import Actor, Episodes, Learner, Transitions
from replay_server import Server, Table
from tests.examples.running import run
from tests.support import ROOT

torch = pytest.importorskip("torch")

from examples import apex_dqn, grpo, impala, plot, r2d2, sac  # noqa: E402
from replay_client.integrations.torch import to_torch  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]


@pytest.fixture
def address(request):
    """A server with the examples' tables, one of them changed as the `table` mark says."""
    tables = tomllib.loads((ROOT / "examples" / "tables.toml").read_text())["tables"]
    tables = [Table(name, **options) for name, options in tables.items()]
    assert tables == [apex_dqn.TABLE, sac.TABLE, r2d2.TABLE, impala.TABLE, grpo.TABLE]
    if mark := request.node.get_closest_marker("table"):
        [table] = mark.args
        tables[tables.index(table)] = table.model_copy(update=mark.kwargs)
    with Server(tables, shards=2) as server:
        yield server.address


@pytest.fixture
def learner(address):
    torch.manual_seed(0)
    with Learner(address) as learner:
        yield learner


def test_apex_learns_to_balance_the_pole():
    log = run(apex_dqn, "--steps", 48_000, "--log-every", 100)
    assert 42_000 < log["steps"][-1] <= 48_000  # a call that resets stores no step
    assert max(log["return"]) > 50  # random actions get 22


@pytest.mark.table(apex_dqn.TABLE, min_size=50, tolerance=128)
def test_apex_stores_atari_frames_singly_and_trains_on_stacks(address, learner):
    log = run(apex_dqn, "--atari", "--address", address, "--steps", 400, "--actors", 1)
    assert log["steps"][-1] == 400
    assert log["updates"][-1] > 0
    assert -21 <= log["return"][-1] < 0
    frame = learner.last("apex")["obs"]
    assert (frame.shape, frame.dtype) == ((84, 84), np.uint8)


@pytest.mark.table(apex_dqn.TABLE, samples_per_insert=None, alpha=1, epsilon=0)
def test_an_apex_actors_priorities_are_the_errors_that_the_learner_finds(
    address, learner, monkeypatch
):
    args = apex_dqn.parse_args(["--steps", "2000", "--actors", "1"])
    envs = apex_dqn.gym.make_vec("CartPole-v1", apex_dqn.ENVS_PER_ACTOR, max_episode_steps=10)
    monkeypatch.setattr(apex_dqn, "make_envs", lambda *_: envs)  # for both kinds of ending
    network = apex_dqn.QNetwork(envs, atari=None)
    network.value.bias.data.zero_()  # or the errors would be lost in rounding
    learner.publish(network.state_dict())
    apex_dqn.act(args, address, 0)

    view = Transitions(apex_dqn.N_STEP, apex_dqn.GAMMA)
    batch = learner.sample("apex", 4000, view=view).to_torch()
    assert batch.data["terminated"].any()
    assert (batch.data["truncated"] & ~batch.data["terminated"]).any()
    errors = apex_dqn.td_errors(network, network, batch.data).detach().abs()
    ratios = (batch.probabilities / errors).numpy()
    differing = set(batch.keys[~np.isclose(ratios, np.median(ratios), rtol=1e-4)])
    # The actor stopped before it could judge its last steps.
    assert len(differing) <= apex_dqn.N_STEP * apex_dqn.ENVS_PER_ACTOR


def test_sac_learns_at_the_tables_ratio(address, learner):
    log = run(sac, "--address", address, "--steps", 3500)
    assert log["steps"][-1] == learner.info("sac").inserted == 3500
    # The tolerance is 256 steps, and two shards may each take a request beyond it.
    assert abs(log["updates"][-1] - (3500 - sac.TABLE.min_size)) < 800
    with Actor(address) as actor:
        weights = to_torch(actor.weights()[1])
    envs = sac.gym.vector.SyncVectorEnv([lambda: sac.make_env("Pendulum-v1")] * 10)
    policy = sac.Policy(envs.envs[0])
    policy.load_state_dict(weights)
    assert sac.evaluate(policy, envs, "cpu") > -900  # random actions get -1,200


def test_r2d2_beats_every_policy_without_memory():
    log = run(r2d2, "--steps", 12_800)
    assert log["steps"][-1] == 12_800
    assert log["return"][-1] > 30


def test_no_policy_without_memory_gets_far_above_15():
    env, episodes = r2d2.Recall(), 200
    earned = np.zeros((r2d2.SYMBOLS, r2d2.SYMBOLS))  # [symbol seen, action]
    for seed, action in np.ndindex(episodes, r2d2.SYMBOLS):
        (obs, _), ended = env.reset(seed=seed), False
        while not ended:
            next_obs, reward, _, ended, _ = env.step(action)
            earned[obs, action] += reward
            obs = next_obs
    assert earned.sum() / episodes == 60  # one action is right at each of 60 steps
    assert 15 <= earned.max(axis=1).sum() / episodes < 16  # the best, even in hindsight


@pytest.mark.table(r2d2.TABLE, samples_per_insert=None, min_size=1)
def test_burn_in_from_a_stored_state_gives_the_values_of_the_whole_episode(address, learner):
    network = r2d2.QNetwork()
    learner.publish(network.state_dict())
    r2d2.act(r2d2.parse_args(["--steps", str(2 * r2d2.ENVS * r2d2.EPISODE_STEPS)]), address)

    episodes = learner.sample("r2d2", 2 * r2d2.ENVS, view=Episodes()).to_torch()
    windows = learner.sample("r2d2", 500, view=r2d2.VIEW).to_torch()
    whole, _ = network(episodes.data["obs"], torch.zeros(len(episodes.keys), r2d2.STATE_SIZE))
    q = r2d2.unroll(network, windows.data)
    seen = windows.data["obs"][:, r2d2.BURN_IN :]
    starts = set()
    for obs, values in zip(episodes.data["obs"], whole, strict=True):
        for start in range(0, r2d2.EPISODE_STEPS - r2d2.VIEW.length + 1, r2d2.VIEW.period):
            part = slice(start, start + r2d2.VIEW.length + 1)
            for found in q[(seen == obs[part]).all(1)]:
                torch.testing.assert_close(found, values[part])
                starts.add(start)
    assert {0, r2d2.BURN_IN, 2 * r2d2.BURN_IN} <= starts


@pytest.mark.layouts(1)
@pytest.mark.parametrize("example", [apex_dqn, grpo, impala, r2d2, sac])
def test_a_server_without_the_table_is_explained(server, example):
    with pytest.raises(SystemExit, match=rf"(?s)'{example.TABLE.name}'.*examples/tables\.toml"):
        example.main(example.parse_args(["--address", server.address]))


@pytest.mark.parametrize("library", ["ale_py", "cv2", "matplotlib", "transformers"])
def test_a_missing_library_names_the_extra(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SystemExit, match=r"replay-server\[examples\]"):
        if library == "matplotlib":
            plot.main(["chart.svg", "run.log"])
        elif library == "transformers":
            grpo.main(grpo.parse_args([]))
        else:
            apex_dqn.main(apex_dqn.parse_args(["--atari"]))


def test_logs_become_a_chart(tmp_path):
    log, chart = tmp_path / "seed $1$.log", tmp_path / "chart.svg"
    log.write_text("a warning\nsteps=10 return=-1.5\nsteps=20 return=2.0\n")
    assert plot.read_log(log.read_text()) == {"steps": [10, 20], "return": [-1.5, 2]}
    plot.main([str(chart), str(log), "--level", "0", "chance"])
    assert ">seed $1$<" in chart.read_text()
    assert ">chance<" in chart.read_text()
