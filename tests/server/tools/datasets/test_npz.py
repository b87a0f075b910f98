import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

from replay_client import InvalidInputError
from replay_server.tools.datasets import npz_arrays
from tests.server.tools.datasets.transfers import Pose, awkward, contents, export, import_
from tests.support import assert_identical, raises_naming

pytestmark = pytest.mark.layouts(3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "items.npz"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(npz_arrays, "BLOCK_BYTES", 8000)


@pytest.mark.table(kind="prioritized")
def test_items_and_priorities_make_the_round_trip(actor, table, target, path):
    rng = np.random.default_rng(0)
    priorities = (10 ** rng.uniform(-9, 6, 40)).astype(np.float32)
    priorities[3] = 0
    actor.insert_batch(table, awkward(rng, 40), priorities)
    actor.flush()
    before = actor.info(table)

    assert "Exported 40 items" in export(actor, table, path)
    assert actor.info(table) == before
    assert "Imported 40 items" in target.take(path)

    assert contents(target.actor, target.table) == contents(actor, table)
    with np.load(path, allow_pickle=False) as arrays:
        assert_identical(arrays["__priorities__"], priorities.astype(np.float64))
        assert all(len(arrays[name]) == 40 for name in arrays if name != "__replay_server__")


@pytest.mark.table(kind="prioritized")
def test_float64_priorities_lose_only_their_last_digits(actor, table, path):
    priorities = 10 ** np.random.default_rng(0).uniform(-3, 60, 1000)
    actor.insert_batch(table, np.arange(1000), priorities)
    actor.flush()
    export(actor, table, path)
    np.testing.assert_allclose(np.load(path)["__priorities__"], priorities, rtol=1e-13)


def test_numpy_reads_the_items_by_name_in_the_order_they_came(actor, table, path):
    count = 2000  # several pages on each shard
    images = np.random.default_rng(0).integers(0, 4, (count, 64, 64), np.uint8)
    half = (np.arange(count) % 64 / 4).astype(ml_dtypes.bfloat16)
    rows = np.arange(count)
    actor.insert_batch(table, {"obs": {"camera.left": images}, 7: [half, Pose(rows, rows > 5)]})
    actor.flush()
    export(actor, table, path)
    arrays = dict(np.load(path))
    del arrays["__replay_server__"]
    expected = {"obs/camera.left": images, "7/0": half.astype(np.float32), "7/1/x": rows}
    assert_identical(arrays, expected | {"7/1/angle": rows > 5})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_users_arrays_become_a_dict(target, path, save):
    rows = np.arange(1000)
    grid = np.stack([rows, -rows, rows * 2]).T
    assert grid.flags.f_contiguous
    save(path, row=rows, grid=grid, big_endian=rows.astype(">f4"), **{"odd/even": rows % 2 == 1})
    target.take(path)
    data = target.draw(300)
    rows = data["row"]
    expected = {"row": rows, "grid": grid[rows], "big_endian": rows.astype(np.float32)}
    assert_identical(data, expected | {"odd/even": rows % 2 == 1})
    target.take(path)
    assert target.size == 2000


def test_unnamed_arrays_become_a_tuple(target, path):
    np.savez(path, [1], [2.5])
    target.take(path)
    assert_identical(target.draw(1), (np.array([1]), np.array([2.5])))


def test_one_unnamed_array_becomes_the_item(target, path):
    np.savez(path, [[1, 2]])
    target.take(path)
    assert_identical(target.draw(1), np.array([[1, 2]]))


def test_a_users_arrays_are_nested_as_the_table_is(target, path):
    target.actor.insert(target.table, {"obs": {"x": np.float32(0)}, 3: [0]}, priority=0)
    np.savez(path, **{"3/0": [5], "obs/x": [0.5], "__priorities__": [1e30]})
    target.take(path)
    assert_identical(target.draw(1), {"obs": {"x": np.float32([0.5])}, 3: [np.array([5])]})


def npy_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zipped(path, *members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members:
            archive.writestr(name, data)


def manifest(text):
    return lambda path: np.savez(path, x=[1], __replay_server__=text)


BAD_FILES = [
    (lambda path: None, ["no such file"]),
    (lambda path: path.write_bytes(b""), ["damaged"]),
    (lambda path: path.write_bytes(npy_bytes([1])), ["not a zip file"]),
    (lambda path: np.savez(path), ["no arrays"]),
    (lambda path: np.savez(path, x=[1, 2], y=[1]), ["'x' has 2", "'y' has 1"]),
    (lambda path: np.savez(path, x=[1], gamma=0.9), ["gamma", "scalar"]),
    (lambda path: np.savez(path, x=[1], text=[["a"]]), ["text", "numbers"]),
    (lambda path: np.savez(path, pickled=np.array([{}])), ["pickled", "object"]),
    (lambda path: np.savez(path, x=[1], __priorities__=[np.nan]), ["priority", "finite"]),
    (lambda path: np.savez(path, x=np.zeros((10**15, 0))), ["capacity", 30000, "--evict"]),
    (lambda path: np.savez(path, **{f"x{n}": [1] for n in range(1030)}), ["arrays", "limit"]),
    (lambda path: zipped(path, ("x.npy", npy_bytes([1, 2])[:-1])), ["x", "damaged", "15 bytes"]),
    (lambda path: zipped(path, ("notes.txt", b"some words")), ["notes.txt", "damaged"]),
    (lambda path: zipped(path, *[(n, npy_bytes([1])) for n in ("x", "x.npy")]), ["2 arrays", "x"]),
    (manifest("{"), ["__replay_server__", "damaged"]),
    (manifest('{"format": 3}'), ["format 3"]),
    (manifest('{"format": 1, "schema": {"item": {"dtype": "int8"}}}'), ["arr_0", "x"]),
]


def test_a_bad_file_is_refused_by_name(target, tmp_path):
    for number, (make, facts) in enumerate(BAD_FILES):
        make(path := tmp_path / f"{number}.npz")
        with raises_naming(InvalidInputError, path, target.table, *facts, "Nothing was imported"):
            target.take(path)
    assert contents(target.actor, target.table) == (None, {})


def test_damage_at_the_very_end_is_found_before_anything_is_sent(target, path):
    np.savez(path, first=np.arange(5000), last=np.arange(5000.0))
    path.write_bytes(path.read_bytes().replace(np.float64(4999).tobytes(), b"12345678"))
    with raises_naming(InvalidInputError, "last", "damaged", "Nothing was imported"):
        target.take(path)
    assert target.size == 0


@pytest.mark.slow
@pytest.mark.table(kind="prioritized")
def test_no_flipped_byte_of_an_export_changes_what_is_imported(actor, table, target, path):
    actor.insert(table, {"a": 1, "b": 2.0}, priority=3)
    actor.flush()
    export(actor, table, path)
    whole, taken = path.read_bytes(), 0
    for position in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[position] ^= 0x11
        path.write_bytes(damaged)
        try:
            target.take(path)
            taken += 1  # such as a date
        except InvalidInputError as error:
            assert "Nothing was imported" in str(error)
    [step] = contents(actor, table)[1]
    assert contents(target.actor, target.table)[1] == {step: taken}


def test_a_file_that_does_not_fit_says_how_much_went_in(target, path):
    target.actor.insert(target.table, {"x": np.uint8(0)})
    np.savez(path, y=[1])
    with raises_naming(InvalidInputError, "x", "y", "Nothing was imported"):
        target.take(path)
    np.savez(path, x=[[1, 2]])
    with raises_naming(InvalidInputError, "item['x']", "shape", "Nothing was imported"):
        target.take(path)
    np.savez(path, x=np.arange(3000) // 10)
    with raises_naming(InvalidInputError, "item['x']", 256, "The first 2000 items"):
        target.take(path)
    assert target.size == 1 + 2000


@pytest.mark.table(capacity=30)
def test_more_than_the_capacity_needs_consent(actor, table, path):
    np.savez(path, np.arange(100))
    with raises_naming(InvalidInputError, 100, 30, "--evict", "Nothing was imported"):
        import_(actor, table, path)
    assert "evicted 70 steps" in import_(actor, table, path, evict=True)
    export(actor, table, kept := path.with_name("kept.npz"))
    assert sorted(np.load(kept)["arr_0"]) == list(range(70, 100))
