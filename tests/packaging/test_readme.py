"""The code that the README shows."""

from pathlib import Path

from tests.support.markdown import python_blocks, run_blocks

README = Path(__file__).parents[2] / "README.md"


def test_the_example_draws_real_transitions():
    batch = run_blocks(python_blocks(README, "Example"))["batch"]
    assert batch.data["obs"].shape == batch.data["next_obs"].shape == (256, 4)
    assert set(batch.data["action"]) == {0, 1}
    assert batch.weights.max() == 1
