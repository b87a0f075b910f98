"""The IMPALA example learns, and its V-trace is the paper's."""

import numpy as np
import pytest

from replay_client import Learner
from replay_server import Server
from tests.examples.running import run

torch = pytest.importorskip("torch")

from examples import impala  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]


def naive_vtrace(values, rewards, discounts, ratios):
    """Equation 1 of Espeholt et al. (2018), term by term, for one unroll."""
    rho = c = np.minimum(ratios, 1)
    deltas = rho * (rewards + discounts * values[1:] - values[:-1])
    targets = values.copy()
    for s in range(len(rewards)):
        for t in range(s, len(rewards)):
            targets[s] += discounts[s:t].prod() * c[s:t].prod() * deltas[t]
    return targets[:-1], rho * (rewards + discounts * targets[1:] - values[:-1])


def test_vtrace_is_the_papers_sum():
    rng = np.random.default_rng(0)
    values, rewards = rng.normal(size=(20, 13)), rng.normal(size=(20, 12))
    discounts = 0.9 * (rng.random(rewards.shape) > 0.15)
    ratios = rng.lognormal(size=rewards.shape) * (rng.random(rewards.shape) > 0.1)
    arrays = values, rewards, discounts, ratios
    found = np.stack(impala.vtrace(*map(torch.from_numpy, arrays)), 1)
    np.testing.assert_allclose(found, list(map(naive_vtrace, *arrays)), atol=1e-12)


def test_an_actors_unrolls_give_each_episode_its_own_returns(monkeypatch):
    envs = impala.gym.make_vec("CartPole-v1", impala.ENVS_PER_ACTOR, max_episode_steps=14)
    monkeypatch.setattr(impala, "make_envs", lambda _: envs)  # for both kinds of ending
    torch.manual_seed(0)
    network = impala.Network()
    with Server([impala.TABLE]) as server, Learner(server.address) as learner:
        learner.publish({"network": network.state_dict(), "updates": 7})
        impala.act(impala.parse_args([]), server.address, 0, groups=2)
        with learner.take("impala", 2) as lease:
            data = lease.to_torch()
    assert list(lease.versions) == [7, 7]

    found, vtrace = [], impala.vtrace
    monkeypatch.setattr(impala, "vtrace", lambda *given: found.append(vtrace(*given)) or found[0])
    impala.impala_loss(network, data)
    (targets, advantages), values = found[0], network.values(data["obs"]).detach()
    resets, terminated = data["resets"], data["terminated"]
    assert not advantages[resets].any()
    assert set(terminated[:, :-1][resets[:, 1:]].tolist()) == {True, False}
    # With the actor's own weights, the targets are plain returns.
    for row, start in (~resets).nonzero().tolist():
        end = next((t for t in range(start, impala.UNROLL) if resets[row, t]), impala.UNROLL)
        last = 0 if terminated[row, end - 1] else values[row, end].item()
        expected = np.polyval([last, *[1] * (end - start)], impala.GAMMA)
        assert targets[row, start].item() == pytest.approx(expected, abs=1e-3)


def test_impala_learns_from_each_unroll_once():
    with Server([impala.TABLE]) as server, Learner(server.address) as learner:
        log = run(impala, "--address", server.address, "--steps", 64_000, "--log-every", 20)
        info = learner.info("impala")
    assert log["steps"][-1] == 64_000
    assert log["updates"][-1] == info.finished == 64_000 // impala.STEPS_PER_UPDATE
    assert info.redelivered == info.dropped == 0
    assert max(log["return"]) > 100  # random actions get 22
