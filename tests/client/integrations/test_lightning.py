"""Lightning trains on a `DataLoader` of batches."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

from torch.utils.data import DataLoader  # noqa: E402

from replay_client import Batch  # noqa: E402
from replay_client.integrations.torch import ReplayDataset  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.layouts(2)]


class Doubler(lightning.LightningModule):
    def __init__(self, update):
        super().__init__()
        self.slope, self.update, self.dtypes = torch.nn.Parameter(torch.zeros(())), update, set()

    def training_step(self, batch, _):
        x = batch.data["x"]
        self.dtypes.add(x.dtype)
        self.update(batch.keys, x)
        return (batch.weights * (self.slope * x - 2 * x) ** 2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
@pytest.mark.parametrize(("precision", "dtype"), [(32, torch.float32), (64, torch.float64)])
def test_it_trains_and_its_keys_update_priorities(actor, learner, table, precision, dtype):
    actor.insert_batch(table, {"x": np.float32([1, 2, 1, 2])})
    actor.flush()
    model = Doubler(lambda keys, priorities: learner.update_priorities(table, keys, priorities))
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=40, precision=precision, barebones=True
    )
    trainer.fit(model, DataLoader(ReplayDataset(learner, table, 32), batch_size=None))
    assert model.slope.item() == pytest.approx(2, abs=0.01) and model.dtypes == {dtype}
    batch = learner.sample(table, 32)
    np.testing.assert_allclose(batch.probabilities, batch.data["x"] / 6)


def test_a_move_to_a_device_takes_all_but_the_keys_and_spares_the_original():
    batch = Batch({"x": (np.ones(2),)}, np.arange(2), np.ones(2), np.ones(2)).to_torch()
    moved = Doubler(None).transfer_batch_to_device(batch, torch.device("meta"), 0)
    assert moved.data["x"][0].is_meta and moved.probabilities.is_meta and moved.weights.is_meta
    assert type(moved) is Batch and moved.keys is batch.keys
    assert batch.data["x"][0].is_cpu and batch.weights.is_cpu
    assert len({batch, moved}) == 2
