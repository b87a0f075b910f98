"""The Python in docs/drawing.md runs as shown."""

import types

import numpy as np
import pytest

from tests.support import ROOT, episode, python_blocks, run_blocks

pytestmark = [pytest.mark.torch, pytest.mark.layouts(2), pytest.mark.table(kind="prioritized")]


def test_the_page_trains_a_network_and_hands_it_to_an_actor(actor, learner, table):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    # Waves, whose discounted sums a linear network can learn exactly.
    obs = np.float32(np.sin(np.arange(101)[:, None] * [1, 1, 2, 2] + [0, 1.5, 0, 1.5]))
    actor.insert_episode(
        table, episode(0, 100, terminated=False) | {"obs": obs, "reward": obs[:-1, 0]}
    )
    actor.flush()
    blocks = python_blocks(ROOT / "docs" / "drawing.md")
    names = run_blocks(blocks, actor=actor, learner=learner, table=table)

    assert names["version"] == actor.weights()[0]  # the poll found the second version
    [poll] = [block for block in blocks if "ReplayTimeoutError" in block.co_names]
    idle = types.SimpleNamespace(publish=lambda weights: None)
    assert run_blocks([poll], **names | {"learner": idle})["weights"] is names["weights"]

    published = {name: torch.from_numpy(each) for name, each in actor.weights()[1].items()}
    torch.testing.assert_close(names["policy"].state_dict(), published)
    # The page trains a little more after it has published.
    torch.testing.assert_close(published, names["network"].state_dict(), atol=0.3, rtol=0)
    assert names["errors"].abs().mean() < 0.1
    assert np.ptp(learner.sample(table, 64).probabilities) > 0
