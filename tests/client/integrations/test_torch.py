"""Tensors go in, and tensors come out."""

import collections

import ml_dtypes
import numpy as np
import pytest

from replay_client import Batch, InvalidInputError, Ragged
from replay_common.arrays import ITEM_SIZES, dtype_named
from tests.support import assert_identical, map_leaves, raises_naming

torch = pytest.importorskip("torch")

from replay_client.integrations.torch import to_torch  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.layouts(2)]

Pair = collections.namedtuple("Pair", "left right")
EVERY_BFLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.int16)  # NaNs and infinities too


def drawn(actor, learner, table, item, count=3):
    actor.insert(table, item)
    actor.flush()
    return learner.sample(table, count)


def test_every_dtype_becomes_its_own_kind_of_tensor_without_a_copy(actor, learner, table):
    item = {name: np.array([0, 1, 100]).astype(dtype_named(name)) for name in ITEM_SIZES}
    batch = drawn(actor, learner, table, item)
    tensors = batch.to_torch("cpu")
    for name, tensor in tensors.data.items():
        assert tensor.dtype == getattr(torch, name)
        assert tensor.tolist() == [item[name].tolist()] * 3
        assert tensor.data_ptr() == batch.data[name].ctypes.data
    assert tensors.keys is batch.keys
    assert tensors.probabilities.dtype == torch.float64
    assert tensors.weights.dtype == torch.float32
    assert type(batch.weights) is np.ndarray


def test_the_nesting_is_kept(actor, learner, table):
    item = {"pair": Pair(1, [2.0, (True,)]), 7: np.zeros((0, 2)), "nothing": ()}
    data = drawn(actor, learner, table, item).to_torch().data
    assert list(data) == ["pair", 7, "nothing"]
    assert data["pair"].left.tolist() == [1] * 3
    assert (type(data["pair"].right), type(data["pair"].right[1])) == (list, tuple)
    assert (data[7].shape, data["nothing"]) == ((3, 0, 2), ())


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "uint16"])
def test_a_ragged_field_works_on_tensors_and_text_is_left_alone(actor, learner, table, dtype):
    rows = [torch.full((n, 2), n).to(getattr(torch, dtype)) for n in range(3)]
    actor.insert_batch(table, {"rows": Ragged(rows), "text": list("012"), "data": [b""] * 3})
    actor.flush()
    batch = learner.sample(table, 3, replace=False)
    data = batch.to_torch().data
    assert data["text"] is batch.data["text"] and data["data"] is batch.data["data"]
    ragged, order = data["rows"], data["text"].argsort()
    assert ragged.values.data_ptr() == batch.data["rows"].values.ctypes.data
    for each in (ragged[order], ragged[torch.from_numpy(order)], ragged[order[::-1].copy()][::-1]):
        assert {type(part) for part in (each.values, each.lengths, each.offsets)} == {torch.Tensor}
        assert [row.tolist() for row in each] == [row.tolist() for row in rows]
    padded, mask = ragged[order][1:].padded(fill=9, side="left")
    assert (padded.dtype, mask.dtype) == (rows[0].dtype, torch.bool)
    assert padded[..., 0].tolist() == [[9, 1], [2, 2]]
    assert mask.tolist() == [[False, True], [True, True]]
    actor.insert_batch(table, data)
    actor.flush()
    assert sorted(learner.sample(table, 6, replace=False).data["rows"].lengths) == [
        0,
        0,
        1,
        1,
        2,
        2,
    ]


def test_a_tensor_keeps_its_values_after_its_batch_is_gone(actor, learner, table):
    # Large batches' memory is used again, and compressed frames are unpacked into it.
    actor.insert_batch(table, np.arange(50, dtype=np.uint8).repeat(2**16).reshape(50, -1))
    actor.flush()
    kept = learner.sample(table, 32).to_torch().data
    before = kept.clone()
    for _ in range(5):
        learner.sample(table, 32)
    assert torch.equal(kept, before)


def test_a_batch_of_tensors_moves_on_to_another_device(actor, learner, table):
    batch = drawn(actor, learner, table, (np.uint16(1),)).to_torch().to_torch("meta")
    assert batch.data[0].dtype == torch.uint16
    assert [each.is_meta for each in (*batch.data, batch.probabilities, batch.weights)] == [
        True
    ] * 3
    with raises_naming(InvalidInputError, "device", "gpu"):
        batch.to_torch("gpu")


def test_what_torch_cannot_take_is_refused_by_name():
    absent = f"cuda:{torch.cuda.device_count()}"
    with raises_naming(InvalidInputError, "device", absent):
        to_torch(np.ones(2), absent)
    for leaf, fact in (object(), "numbers"), (np.ones(2)[::-1], "negative"):
        with raises_naming(InvalidInputError, "to_torch", fact):
            to_torch({"a": leaf})
    with raises_naming(InvalidInputError, "fill", "uint16"):
        to_torch(Ragged([np.uint16([1]), []])).padded(fill=-100)


def test_publishing_a_network_points_to_its_state_dict(learner):
    layer = torch.nn.Linear(2, 2)
    for network in layer, torch.nn.Sequential(layer):
        with raises_naming(InvalidInputError, type(network).__name__, ".state_dict()"):
            learner.publish(network)


@pytest.fixture
def transfers(monkeypatch):
    """Stands in for a GPU, so it shows only what torch is asked to do."""
    calls = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: calls.append("pin") or self)
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, to, **how: calls.append((str(to), how)) or self
    )
    return calls


def small_batch():
    return Batch({"x": np.ones(2)}, np.arange(2), np.ones(2), np.ones(2, np.float32))


def test_a_copy_to_a_gpu_is_pinned_and_does_not_block(transfers):
    small_batch().to_torch("cuda:1")
    assert transfers == ["pin", ("cuda:1", {"non_blocking": True})] * 3


def test_a_data_loader_can_pin_a_batch(transfers):
    batch = torch.utils.data._utils.pin_memory.pin_memory(small_batch())
    assert transfers.count("pin") == 3
    assert type(batch.keys) is np.ndarray


def test_an_actor_takes_any_dense_tensor(actor, learner, table):
    grid = torch.arange(6.0).reshape(2, 3).requires_grad_()
    item = {
        "parameter": torch.nn.Parameter(grid),
        "transposed": (grid * 2).T,
        "expanded": torch.tensor(5).expand(2, 2),
        "scalar": grid.sum(),
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }
    expected = {
        "parameter": np.float32([[0, 1, 2], [3, 4, 5]]),
        "transposed": np.float32([[0, 6], [2, 8], [4, 10]]),
        "expanded": np.full((2, 2), 5),
        "scalar": np.float32(15),
        "conjugate": np.complex64([1 - 2j]),
    }
    actor.insert(table, item)
    actor.insert_batch(table, map_leaves(lambda leaf: torch.stack([leaf, leaf]), item))
    with torch.no_grad():
        grid.zero_()
    actor.flush()
    data = learner.sample(table, 3, replace=False).data
    assert_identical(data, map_leaves(lambda leaf: np.stack([leaf] * 3), expected))


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
def test_steps_and_priorities_can_be_tensors(actor, learner, table):
    one = torch.ones(2, requires_grad=True)
    writer = actor.writer(table, num_envs=2, autoreset="next_step")
    writer.reset(one * 0)
    ends, priority = torch.tensor([True, True]), one * torch.tensor([1, 3])
    writer.step(torch.arange(2), one, one.bfloat16(), ends, ~ends, priority=priority)
    actor.flush()
    batch = learner.sample(table, 64).to_torch()
    assert batch.data["reward"].tolist() == [1] * 64
    np.testing.assert_allclose(batch.probabilities, 0.25 + 0.5 * batch.data["action"])

    errors = (batch.data["action"] * 2 - 3).bfloat16().requires_grad_()
    learner.update_priorities(table, batch.keys, errors)
    batch = learner.sample(table, 64)
    np.testing.assert_allclose(batch.probabilities, 0.75 - 0.5 * batch.data["action"])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.eye(2, dtype=torch.bfloat16).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.zeros(2, dtype=torch.float8_e4m3fn), "Float8_e4m3fn"),
    ],
)
def test_a_tensor_that_cannot_be_stored_is_refused_by_name(actor, table, make, cause):
    with pytest.raises(InvalidInputError, match=rf"(?is)item\['odd'\].*{cause}"):
        actor.insert(table, {"odd": make()})
    actor.flush()
    assert actor.info(table).inserted == 0


def test_bfloat16_keeps_its_bits(actor, learner, table):
    bits = EVERY_BFLOAT16.reshape(256, 256)
    tensor = torch.from_numpy(bits).view(torch.bfloat16).requires_grad_()
    batch = drawn(actor, learner, table, (tensor.T, tensor[63, 128]), count=1)
    assert_identical(batch.data[0][0], bits.T.view(ml_dtypes.bfloat16))
    grid, scalar = batch.to_torch().data
    assert grid.dtype == torch.bfloat16
    assert_identical(grid[0].view(torch.int16).numpy(), bits.T)
    assert scalar.tolist() == [1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_published_state_dict_loads_into_an_actors_network(actor, learner, dtype):
    def network(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        return layers.to(getattr(torch, dtype))

    trained, acting = network(1), network(2)
    inputs = torch.randn(8, 3, dtype=getattr(torch, dtype))
    trained(inputs)  # moves the running statistics, and their count, which has no axis
    version = learner.publish(trained.state_dict())
    acting.load_state_dict(to_torch(actor.weights(newer_than=version - 1)[1]))
    torch.testing.assert_close(acting.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert acting[1].num_batches_tracked == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_state_dicts_tied_entries_come_back_as_one_tensor(actor, learner, dtype):
    network = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    network[1].weight = network[0].weight
    state = network.to(getattr(torch, dtype)).state_dict()
    assert state["0.weight"] is not state["1.weight"]
    learner.publish(state)
    weights = actor.weights()[1]
    torch.testing.assert_close(to_torch(weights), dict(state), rtol=0, atol=0)
    for device in ("cpu", "meta"):
        tensors = to_torch(weights, device)
        assert tensors["0.weight"] is tensors["1.weight"]


def test_tensors_are_tied_only_if_they_read_the_same_memory_alike(actor, learner):
    square = torch.complex(torch.arange(4.0), torch.ones(4)).reshape(2, 2)
    distinct = [square, square.T, square.conj(), square[0], square[1], square.clone()]
    distinct += [square.imag, square.conj().imag, torch.zeros(0), torch.zeros(0)]
    learner.publish([*distinct, torch.nn.Parameter(square), square.numpy()])
    *got, parameter, array = to_torch(actor.weights()[1])
    torch.testing.assert_close(got, distinct, rtol=0, atol=0)
    assert len(set(map(id, got))) == len(distinct)
    assert got[0] is parameter is array


def test_equal_scalars_become_tensors_of_their_own():
    first, second = to_torch([1, 1])
    first += 1
    assert second == 1
