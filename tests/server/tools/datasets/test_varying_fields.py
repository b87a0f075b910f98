"""Text, bytes, ragged and JPEG fields in exports and imports."""

import sys
import tracemalloc

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage

from replay_client import Episodes, InvalidInputError, Ragged
from replay_client.reading import read_pages, table_schema
from replay_common import limits
from replay_server.tools.datasets import npz_arrays
from tests.server.tools.datasets.transfers import as_buffers, contents, export, import_, noise
from tests.support import assert_identical, episode, raises_naming

pytestmark = [pytest.mark.layouts(2), pytest.mark.filterwarnings("ignore:.* None")]

TEXTS = ["", "go", "é\n\U0001f916", " trailing "]
NOTHING = "Nothing was imported"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(npz_arrays, "BLOCK_BYTES", 200)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.npz"


def varying(rng, rows):
    def ragged(dtype, *shape, longest=30):
        lengths = rng.integers(0, longest + 1, rows)
        return Ragged.from_lengths(noise(rng, dtype, lengths.sum(), *shape), lengths)

    return {
        "text": [TEXTS[n % 4] + "\0" * (n % 3) for n in range(rows)],
        "blob": [rng.bytes(n % 5) + b"\0" * (n % 2) for n in range(rows)],
        "tokens": ragged("int32"),
        "deep": (ragged("bfloat16", 2, 3), {"values": ragged("bool", longest=0)}),
        "id": np.arange(rows),
    }


def columns(client, table):
    [page] = read_pages(client, table, 0)
    return page.columns()


@pytest.mark.table(kind="prioritized")
def test_items_make_the_round_trip_and_numpy_reads_them(actor, table, target, path):
    rng = np.random.default_rng(0)
    actor.insert_batch(table, batch := varying(rng, 41), rng.random(41, np.float32))
    actor.flush()
    export(actor, table, path)
    assert "Imported 41 items" in target.take(path)
    assert contents(target.actor, target.table) == contents(actor, table)

    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    text, blobs, tokens = (
        np.split(arrays[f"{name}/values"], arrays[f"{name}/offsets"][1:-1])
        for name in ("text", "blob", "tokens")
    )
    for row, number in enumerate(arrays["id"].tolist()):
        assert text[row].tobytes().decode() == batch["text"][number]
        assert blobs[row].tobytes() == batch["blob"][number]
        assert_identical(tokens[row], batch["tokens"][number])


@pytest.mark.table(kind="prioritized")
def test_episodes_make_the_round_trip(actor, table, target, path):
    rng = np.random.default_rng(0)
    for steps in 1, 9, 4, 30:
        parts = {"obs": varying(rng, steps + 1), "extras": varying(rng, steps)}
        data = episode(0, steps, terminated=steps > 5) | parts
        actor.insert_episode(table, data, rng.random(steps, np.float32))
    actor.flush()
    assert "Exported 4 episodes (44 steps)" in export(actor, table, path)
    assert "Imported 4 episodes (44 steps)" in target.take(path)
    assert contents(target.actor, target.table) == contents(actor, table)
    with np.load(path, allow_pickle=False) as arrays:
        lengths = arrays["episodes/length"]
        assert_identical(arrays["episodes/terminated"], lengths > 5)
        assert_identical(arrays["obs/id"], np.concatenate([np.arange(n + 1) for n in lengths]))


@pytest.mark.layouts(1)
@pytest.mark.parametrize("name", ["out.npz", "out"])
def test_an_episode_that_pages_keep_apart_is_joined(actor, table, target, tmp_path, name):
    def said(step):
        return [f"{env} {step} " * 20_000 for env in "ab"]

    writer = actor.writer(table, num_envs=2, autoreset="disabled")
    writer.reset(said(0))
    for step in range(1, 26):
        writer.step([0, 1], said(step), [1.0, 1.0], [False] * 2, [False] * 2)
    actor.flush()
    assert len(list(read_pages(actor, table, 0))) > 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(npz_arrays, "BLOCK_BYTES", 1 << 20)
        export(actor, table, tmp_path / name)
        target.take(tmp_path / name)
    data = target.draw(64, view=Episodes())
    assert data["truncated"][:, -1].all()
    assert set(map(tuple, data["obs"])) == set(zip(*map(said, range(26)), strict=True))


@pytest.mark.layouts(1)
@pytest.mark.slow
def test_memory_follows_the_blocks_and_not_the_table(actor, table, target, path, monkeypatch):
    monkeypatch.setattr(npz_arrays, "BLOCK_BYTES", 1 << 20)
    rng = np.random.default_rng(0)
    actor.insert_batch(table, [rng.bytes(200_000) for _ in range(400)])
    actor.flush()
    tracemalloc.start()
    try:
        export(actor, table, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    sizes, insert = [], target.actor.insert_batch
    monkeypatch.setattr(
        target.actor, "insert_batch", lambda *args: (sizes.append(len(args[1])), insert(*args))
    )
    target.take(path)
    assert sizes == [5] * 80


@pytest.mark.layouts(1)
@pytest.mark.table(jpeg=["obs"])
@pytest.mark.parametrize("name", ["out.npz", "out"])
def test_pictures_leave_decoded_and_come_in_encoded(
    actor, table, target, tmp_path, name, monkeypatch
):
    frames = noise(np.random.default_rng(0), "uint8", 4, 3, 16, 24)
    actor.insert_episode(table, episode(0, 3) | {"obs": frames})
    actor.flush()
    decoded = columns(actor, table)[0]
    export(actor, table, tmp_path / name)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "simplejpeg", None)
        with raises_naming(InvalidInputError, "replay-server[jpeg]"):
            export(actor, table, tmp_path / f"other-{name}")
        with raises_naming(InvalidInputError, "replay-server[jpeg]", NOTHING):
            import_(actor, table, tmp_path / name)
        target.take(tmp_path / name)
    assert [each.name for each in tmp_path.iterdir()] == [name]
    assert_identical(target.draw(1, view=Episodes())["obs"][0], decoded)
    assert not table_schema(target.actor, target.table).varying
    assert "Imported 1 episode" in import_(actor, table, tmp_path / name)


@pytest.mark.layouts(1)
@pytest.mark.table(ragged=["tokens"], jpeg=["camera"])
def test_your_own_arrays_follow_the_settings_of_the_table(actor, table, path):
    tokens = {"tokens/values": np.int16([7, 8, 9]), "tokens/offsets": np.uint32([0, 3, 3])}
    camera = np.full((2, 8, 8), 100, np.uint8)
    np.savez_compressed(path, prompt=["é", "two"], tag=[b"a", b""], camera=camera, **tokens)
    for _ in "into an empty table", "and into one with a schema":
        import_(actor, table, path)
    prompt, tag, pictures, rows = columns(actor, table)
    assert (prompt.tolist(), tag.tolist()) == (["é", "two"] * 2, [b"a", b""] * 2)
    assert [row.tolist() for row in rows] == [[7, 8, 9], []] * 2
    assert (pictures == 100).all() and "JPEG" in str(table_schema(actor, table))


def at(index, value):
    def change(array):
        array[index] = value
        return array

    return change


@pytest.mark.layouts(1)
def test_a_bad_file_changes_nothing(actor, table, target, path, monkeypatch):
    for start in range(0, 60, 20):
        text = [f"step {start + n}" for n in range(21)]
        actor.insert_episode(table, episode(0, 20) | {"obs": text, "action": Ragged([[1]] * 20)})
    actor.flush()
    export(actor, table, path)
    with np.load(path) as file:
        arrays = dict(file)
    for name, change, *facts in [
        ("obs/values", at(-1, 0xFF), "obs", "not UTF-8"),
        ("obs/values", lambda array: array[:-1], "obs/offsets", "don't add up"),
        ("obs/values", lambda array: np.append(array, array), "don't add up"),
        ("obs/offsets", at(0, 1), "start at 0"),
        ("obs/offsets", at(-2, 0), "never fall"),
        ("obs/offsets", at(-1, 2**62), "don't add up"),
        ("obs/offsets", lambda array: array / 1, "obs/offsets", "whole numbers"),
        ("obs/offsets", lambda array: array[:-1], "63 rows", "has 62"),
        ("action/values", lambda array: array + 0.5, "action", "int64"),
        ("action/values", lambda array: array[:, None], "action", "shape"),
        ("episodes/length", at(-1, 21), "don't add up"),
        ("episodes/length", lambda _: [60, 0, 0], "at least one step"),
        ("episodes/terminated", lambda array: array[1:], "episodes/terminated", "(3,)"),
    ]:
        np.savez(path, **arrays | {name: change(arrays[name].copy())})
        with raises_naming(InvalidInputError, *facts, NOTHING):
            target.take(path)
    np.savez(path, **arrays)
    monkeypatch.setattr(limits, "MAX_ITEM_BYTES", 6)
    with pytest.raises(InvalidInputError, match="bytes in"):
        target.take(path)
    assert table_schema(target.actor, target.table) is None


def talk(steps):
    text = [TEXTS[n % 4] for n in range(steps + 1)]
    return episode(0, steps) | {
        "obs": {"task": text, "x": np.arange(steps + 1)},
        "action": text[1:],
    }


def test_minari_reads_our_text(actor, table, target, tmp_path):
    actor.insert_episode(table, (data := talk(5)) | {"extras": {"note": ["é"] * 5}})
    actor.flush()
    export(actor, table, tmp_path / "out")
    [found] = dataset = minari.MinariDataset(tmp_path / "out" / "data")
    assert (found.observations["task"], found.actions) == (data["obs"]["task"], data["action"])
    assert found.infos["extras"]["note"].tolist() == ["é".encode()] * 5 + [b""]
    assert all(text in dataset.observation_space["task"] for text in TEXTS)
    target.take(tmp_path / "out")
    again = target.draw(1, view=Episodes())
    assert again["obs"]["task"][0].tolist() == data["obs"]["task"]
    assert again["extras"]["note"][0].tolist() == ["é"] * 5


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_we_read_the_text_of_minari(target, tmp_path, data_format):
    text, data = spaces.Text(20, min_length=0), talk(5)
    obs_space = spaces.Dict(task=text, x=spaces.Discrete(9))
    storage = MinariStorage.new(tmp_path, obs_space, text, data_format=data_format)
    storage.update_episodes(as_buffers([data]))
    target.take(tmp_path)
    found = target.draw(1, view=Episodes())
    assert found["obs"]["task"][0].tolist() == data["obs"]["task"]
    assert found["action"][0].tolist() == data["action"]


@pytest.mark.layouts(1)
@pytest.mark.parametrize(
    ("action", "cause"), [([b"x"], "bytes"), (Ragged([[1]]), "(any)"), (["a\0"], "NUL")]
)
def test_what_minari_has_no_form_for_is_refused(actor, table, tmp_path, action, cause):
    actor.insert_episode(table, episode(0, 1) | {"action": action})
    actor.flush()
    with raises_naming(InvalidInputError, "action", cause, ".npz"):
        export(actor, table, tmp_path / "out")
    assert not list(tmp_path.iterdir())
