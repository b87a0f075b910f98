"""What reshard refuses, and what it leaves when it is stopped."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from replay_client import ReplayError
from replay_server import Server, Table
from replay_server.catalogue import Catalogue, Saved
from replay_server.storage import labels
from replay_server.storage.catalogue import write_catalogue
from replay_server.storage.checkpoints import Checkpoints
from tests.server.resharding.contents import files_in, reshard
from tests.server.storage import format_1
from tests.support import PATIENCE, assert_names, command, eventually
from tests.support.shards import full_disk

UNIFORM = labels.table_folder("uniform", 0)
BLOCK = f"shard-1/{UNIFORM}/rows-0000000001-{0:020}"


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(format_1.__file__).parent / "format-2", tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


def refusal(old, new, shards=3):
    files = files_in(old)
    with pytest.raises(ReplayError) as caught:
        reshard(old, new, shards)
    assert files_in(old) == files
    return str(caught.value)


def cut_short(path):
    os.truncate(path, path.stat().st_size - 9)


def as_checkpoint(root):
    for index in range(2):
        Checkpoints(root, index, 2).seal(root / f"shard-{index}", "id")
    return root


def save(root, **saved):
    write_catalogue(root / "shard-1", Saved(**saved))


FAULTS = {
    "shard-1 is missing": lambda old: shutil.rmtree(old / "shard-1"),
    "shard-0 is missing": lambda old: shutil.rmtree(old / "shard-0"),
    "neither a data directory": shutil.rmtree,
    f"{UNIFORM} is missing": lambda old: shutil.rmtree(old / "shard-1" / UNIFORM),
    "shard.json is damaged": lambda old: cut_short(old / "shard-0" / "shard.json"),
    "format 99": lambda old: (old / "shard-0" / "shard.json").write_text('{"format": 99}'),
    "was interrupted": lambda old: (old / "restoring-1").write_text('"first"'),
    "is unfinished": lambda old: (old / labels.UNFINISHED_RESHARD).mkdir(),
    "is incomplete": lambda old: (as_checkpoint(old) / BLOCK).unlink(),
    "and should have": lambda old: cut_short(as_checkpoint(old) / BLOCK),
    "don't belong together": lambda old: save(old, catalogue=Catalogue(timeline="other")),
    "capacity 2 is below": lambda old: save(old, configured={"t": Table("t", capacity=2)}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_unfit_source_is_refused_before_anything_is_made(old, new, cause):
    FAULTS[cause](old)
    assert cause in refusal(old, new)
    assert not new.exists()


@pytest.mark.parametrize("name", [BLOCK, "shard-1/weights", f"shard-1/{UNIFORM}/snapshot"])
def test_damage_is_refused_and_leaves_nothing_to_serve(old, new, name):
    sound = (old / name).read_bytes()
    cut_short(old / name)
    assert f"{old / name} is damaged" in refusal(old, new)
    assert_unfinished(new)
    (old / name).write_bytes(sound)
    reshard(old, new, 2)
    assert sorted(path.name for path in new.iterdir()) == ["shard-0", "shard-1"]


def assert_unfinished(new):
    with pytest.raises(ReplayError, match="is unfinished"):
        Server(format_1.TABLES, shards=3, data_dir=new)


def test_a_source_in_use_is_refused(old, new):
    with labels.locked(old / "shard-1"):
        assert "shard-1 is in use" in refusal(old, new)


def test_the_new_folder_must_be_empty_and_apart(old, new):
    (link := new.with_name("link")).symlink_to(old / "shard-0")
    for inside in old / "shard-1" / "new", old / "shard-2", old / "checkpoints" / "a", link / "a":
        assert "lies among the files" in refusal(old, inside)
    assert "is not empty" in refusal(old, old)
    reshard(old, new, 1)
    files = files_in(new)
    assert "is not empty, since it has shard-0" in refusal(old, new)
    assert files_in(new) == files
    assert "Not a directory" in refusal(old, new / "shard-0" / "shard.json")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_reshard_can_be_run_again(old, new, how):
    (weights := old / "shard-1" / "weights").unlink()
    os.mkfifo(weights)  # on which it waits
    arguments = [*command.COMMAND, "reshard", old, new, "--shards", "3"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: (new / labels.UNFINISHED_RESHARD / "shard-2").exists())
            assert "another reshard" in refusal(old, new)
            with pytest.raises(ReplayError, match="in use"), labels.locked(old / "shard-0"):
                pass
        finally:
            process.send_signal(how)
        said = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode and (how == signal.SIGKILL or "Error: interrupted" in said)
    assert_unfinished(new)
    weights.unlink()
    (new / "shard-0").mkdir()  # as if it had begun to move them
    reshard(old, new, 2)
    assert sorted(path.name for path in new.iterdir()) == ["shard-0", "shard-1"]


def test_a_full_disk_is_named_and_its_room_given_back(old, new):
    with full_disk(os.getpid()):
        said = refusal(old, new)
    assert_names(said, "File too large", "run the same command again")
    assert list(new.rglob("*")) == [new / labels.UNFINISHED_RESHARD]


@pytest.mark.slow
def test_the_report_says_what_a_full_table_will_lose(old, new):
    save(old, configured={"episodic": Table("episodic", "episodic", 56)})
    report = command.output("reshard", old, new, "--shards", 3)
    assert_names(report, "2 shards to 3", "'items': 8 items", "8 episodes (56 steps)", "weights")
    assert report.count("evicted") == 1
    assert_names(report, "capacity of 56, at least 1 step will be evicted", "raise it to 57")
