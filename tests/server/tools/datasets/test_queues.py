"""Export and import of queues."""

import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, Ragged, ReplayTimeoutError
from replay_client.reading import stage_schemas
from replay_server import Server, Table
from replay_server.tools.datasets import npz_arrays, queue_import
from tests.server.tools.datasets.transfers import awkward, export, import_
from tests.support import assert_identical, assert_names, episode
from tests.support.command import output
from tests.support.monitoring import ODD_NAME
from tests.support.pipeline import PROMPT, pipeline, stalled

ORDERS = ("fifo", "lifo", "priority")
STAGES = ("a/b", ODD_NAME, "..")


@pytest.fixture(scope="module")
def address():
    tables = [pipeline(n) for n in ("work", "copy", "ended", "other", "busy", "sound", "items")]
    tables += [pipeline("small", capacity=22), pipeline("light", max_bytes=5000)]
    tables += [pipeline("two", ["generate", "train"]), Table("steps"), Table("episodes")]
    tables += [Table(f"{o}{n}", "queue", stages=STAGES, order=o) for o in ORDERS for n in (1, 2)]
    tables += [Table(name, "queue") for name in ("odd1", "odd2", "raw")]
    tables += [Table("jpeg", "queue", jpeg=["camera"]), Table("raced", "queue", 4)]
    with Server(tables, shards=2) as server:
        yield server.address


@pytest.fixture
def actor(address):
    with Actor(address) as actor:
        yield actor


@pytest.fixture(scope="module")
def exported(address, tmp_path_factory):
    path = tmp_path_factory.mktemp("queue") / "work.npz"
    with stalled(address) as hung, Actor(address) as actor:
        before = counts(actor, "work")
        assert "Exported 17 groups (23 rows)" in export(actor, "work", path)
        assert counts(actor, "work") == before
        hung.ack({"reward": np.zeros(4, np.float32)})  # the lease is still its worker's
    return path


def counts(actor, queue):
    info = actor.info(queue)
    return info.size, info.bytes, [(each.ready, each.leased) for each in info.stages.values()]


def refusal(actor, queue, path, **options):
    """Of an import that must change nothing, schemas included."""
    before = counts(actor, queue), stage_schemas(actor, queue)
    with pytest.raises(InvalidInputError, match="Nothing was imported") as caught:
        import_(actor, queue, path, **options)
    assert (counts(actor, queue), stage_schemas(actor, queue)) == before
    return str(caught.value)


def test_numpy_alone_reads_an_export(exported):
    with np.load(exported, allow_pickle=False) as file:
        arrays = dict(file)
    assert arrays["score/sizes"].tolist() == [2] * 5  # with the two that are leased
    assert arrays["score/versions"].tolist() == [7] * 5
    assert arrays["score/priorities"].tolist() == [0] * 5
    assert np.diff(arrays["score/data/tokens/offsets"]).tolist() == list(range(1, 11))
    assert arrays["train/data/reward"].tolist() == [0.5, 0.5]
    prompts = arrays["generate/data/prompt/values"].tobytes().decode()
    assert prompts == "".join(map(PROMPT.format, range(9, 20)))


def test_the_commands_copy_a_pipeline(address, actor, exported, tmp_path):
    assert "17 groups (23 rows)" in output("import", "copy", exported, "--address", address)
    assert counts(actor, "copy")[2] == [(11, 0), (5, 0), (1, 0)]
    output("export", "copy", tmp_path / "again.npz", "--address", address)
    with np.load(exported) as first, np.load(tmp_path / "again.npz") as second:
        assert_identical(*({n: f[n] for n in f if "/keys" not in n} for f in (first, second)))


@pytest.mark.parametrize("order", ORDERS)
def test_groups_keep_their_places_at_every_later_stage(actor, tmp_path, monkeypatch, order):
    monkeypatch.setattr(npz_arrays, "BLOCK_BYTES", 64)  # less than some groups have
    source, copy, rng = f"{order}1", f"{order}2", np.random.default_rng(0)
    for number in range(40):
        size = int(rng.integers(1, 5))
        rows = {"n": np.full(size, number), "row": Ragged([np.arange(n) for n in range(size)])}
        actor.insert_group(source, rows, priority=int(rng.integers(-1, 2)), version=number)
    actor.flush()
    for stage, count in zip(STAGES, (30, 14), strict=False):
        leases = [actor.take(source, 1, stage=stage) for _ in range(count)]
        for lease in leases:  # so that the stages' keys interleave
            (lease.ack if rng.random() < 0.6 else lease.release)()
    export(actor, source, tmp_path / "q.npz")
    import_(actor, copy, tmp_path / "q.npz")
    assert counts(actor, copy) == counts(actor, source)

    def drained(queue):
        for stage in STAGES:
            with actor.take(queue, 40, stage=stage, at_least=1) as lease:
                yield lease.data["n"], lease.data["row"].values, lease.sizes, lease.versions

    assert_identical(list(drained(copy)), list(drained(source)))


def test_every_dtype_and_nesting_comes_back(actor, tmp_path):
    rows = awkward(np.random.default_rng(0), 6)
    rows |= {"frames": np.ones((6, 1500, 1500), np.uint8), "bytes": [b"\0", b""] * 3}
    actor.insert_group("odd1", rows)
    actor.insert_batch("odd1", rows)
    actor.end_input("odd1")
    assert "end_input again" in export(actor, "odd1", tmp_path / "q.npz")
    import_(actor, "odd2", tmp_path / "q.npz")
    assert counts(actor, "odd2") == counts(actor, "odd1")
    with actor.take("odd1", 7) as first, actor.take("odd2", 7) as second:
        assert second.sizes.tolist() == [6, 1, 1, 1, 1, 1, 1]
        assert_identical(second.data, first.data)


def test_pictures_are_exported_decoded_and_follow_the_next_queue(actor, tmp_path):
    actor.insert_group("jpeg", {"camera": np.full((2, 16, 16, 3), 128, np.uint8)})
    actor.flush()
    export(actor, "jpeg", tmp_path / "q.npz")
    for queue, count in ("raw", 1), ("jpeg", 2):
        import_(actor, queue, tmp_path / "q.npz")
        with actor.take(queue, count) as lease:
            assert_identical(lease.data["camera"], np.full((2 * count, 16, 16, 3), 128, np.uint8))


def test_plain_items_become_groups_of_one_at_the_first_stage(actor, tmp_path):
    np.savez(tmp_path / "own.npz", prompt=["a", "bc", "d"], __priorities__=[1, -2, 3])
    assert "3 groups (3 rows)" in import_(actor, "items", tmp_path / "own.npz")
    export(actor, "items", tmp_path / "q.npz")
    with np.load(tmp_path / "q.npz") as arrays:
        assert arrays["generate/priorities"].tolist() == [1, -2, 3]
    with actor.take("items", 5, stage="generate") as lease:
        assert (list(lease.data["prompt"]), lease.sizes.tolist()) == (["a", "bc", "d"], [1, 1, 1])


def test_an_import_that_cannot_fit_is_refused_whole(actor, exported):
    assert_names(refusal(actor, "small", exported), "23 rows", "capacity=22")
    assert_names(refusal(actor, "light", exported), "bytes", "max_bytes=5000")
    assert_names(refusal(actor, "two", exported), "'score'", "same stages")
    assert "never evicts" in refusal(actor, "sound", exported, evict=True)
    actor.end_input("ended")
    assert "end_input" in refusal(actor, "ended", exported)
    actor.insert_batch("busy", {"prompt": ["a"] * 78})
    actor.insert("other", {"question": "a"})  # at the stage whose groups would be sent last
    actor.flush()
    assert_names(refusal(actor, "busy", exported), "holds 78", "finish some")
    assert_names(refusal(actor, "other", exported), "stage 'generate'", "question")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("score/sizes", [2, 2, 2, 2, 3], "don't add up"),
        ("score/sizes", [2, 2, 2, 4, 0], "a group's size"),
        ("score/versions", [7, 7], "score/versions"),
        ("score/versions", [-1] * 5, "a version"),
        ("score/keys", [5, 4, 3, 2, 1], "must rise"),
        ("generate/priorities", [0] * 10 + [np.nan], "finite"),
        ("train/data/reward", None, "lacks"),
        ("train/data/more", [1, 2], "train/data/more"),
    ],
)
def test_a_bad_array_is_refused_before_any_group_is_sent(
    actor, exported, tmp_path, name, value, cause
):
    with np.load(exported) as file:
        arrays = {n: a for n, a in (dict(file) | {name: value}).items() if a is not None}
    np.savez(tmp_path / "bad.npz", **arrays)
    assert cause in refusal(actor, "sound", tmp_path / "bad.npz")


def test_damage_at_the_end_of_a_large_array_is_found_first(actor, exported, tmp_path):
    with np.load(exported) as file:
        arrays = dict(file)
    arrays["generate/data/prompt/values"] = np.frombuffer(b"a" * 109_996 + b"last", np.uint8)
    arrays["generate/data/prompt/offsets"] = np.arange(12) * 10_000
    np.savez(path := tmp_path / "bad.npz", **arrays)
    path.write_bytes(path.read_bytes().replace(b"alast", b"alost"))
    assert "CRC" in refusal(actor, "sound", path)


def test_an_import_gives_up_if_others_take_its_room(address, actor, tmp_path, monkeypatch):
    def fill_and_write(*args):
        with Actor(address) as other:
            other.insert_batch("raced", np.arange(3))
        write(*args)

    write = queue_import.write_groups
    monkeypatch.setattr(queue_import, "write_groups", fill_and_write)
    monkeypatch.setattr(queue_import, "_PATIENCE", 0.2)
    np.savez(tmp_path / "own.npz", np.arange(3))
    with pytest.raises(ReplayTimeoutError, match=r"is full.*\nAt most the first 3 groups"):
        import_(actor, "raced", tmp_path / "own.npz")
    actor.take("raced", 4).ack()  # so that the actor can close


def test_queues_and_episodes_do_not_mix(actor, exported, tmp_path):
    actor.insert_episode("episodes", episode(0, 3))
    actor.flush()
    for name, cause in ("episodes.npz", "not one of episodes"), ("episodes-v0", "not a Minari"):
        export(actor, "episodes", tmp_path / name)
        assert cause in refusal(actor, "sound", tmp_path / name)
    with pytest.raises(InvalidInputError, match=r"a queue's export.*'generate'"):
        import_(actor, "steps", exported)
    with pytest.raises(InvalidInputError, match=r"is a queue.*\.npz"):
        export(actor, "work", tmp_path / "work-v0")
    with pytest.raises(InvalidInputError, match="no groups"):
        export(actor, "sound", tmp_path / "empty.npz")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["episodes-v0", "episodes.npz"]
