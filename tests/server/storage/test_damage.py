"""A torn end is dropped. Any other damage stops the start, until it is told to salvage."""

import random
import re

import numpy as np
import pytest

from replay_client import ReplayError
from replay_common.steps import RUN
from replay_server.core.records import Code
from replay_server.storage.files import read_records
from tests.server.core import twin
from tests.server.core.columns import episode_schema
from tests.server.storage.damaged import (
    assert_as_written,
    assert_refused_as_damaged,
    check_mutation,
    endings_by_step,
    forging,
    lay_out,
    reopen,
    sound_files,
)
from tests.server.storage.inline import files
from tests.support import SEED


def file_named(paths, prefix):
    return next(path for path in paths if path.name.startswith(prefix))


def updates_by_step(held):
    """Each one's priority, and a reward, which may have been written back."""
    steps, [number, _] = held["steps"], episode_schema(twin.LARGE).numbers["reward"]
    rewards = np.frombuffer(steps.columns[number].plain.data, np.float32).reshape(steps.count, -1)
    updates = zip(np.frombuffer(steps.priorities.data), rewards.tolist(), strict=True)
    return dict(zip(endings_by_step(steps.runs), updates, strict=True))


@pytest.mark.parametrize("tail", [b"", bytes(4096), b"garbage" * 99], ids=["cut", "zeros", "junk"])
@pytest.mark.parametrize("kept", [1, 31, 40])
def test_a_torn_last_record_is_dropped_with_a_warning(tmp_path, caplog, kept, tail):
    journal = file_named(lay_out("prioritized", tmp_path), "journal")
    whole = journal.read_bytes()
    journal.write_bytes(whole + whole[list(read_records(journal))[-2].end :][:kept] + tail)
    assert reopen("prioritized", tmp_path) == sound_files("prioritized")[1]
    assert re.search(f"{journal.name}.*torn", caplog.text)
    caplog.clear()
    reopen("prioritized", tmp_path)
    assert "torn" not in caplog.text


def test_a_long_restore_shows_its_progress(tmp_path, caplog, monkeypatch):
    lay_out("prioritized", tmp_path)
    monkeypatch.setattr("replay_server.storage.restore._PROGRESS_EVERY", -1)
    with caplog.at_level("INFO", "replay_server"):
        reopen("prioritized", tmp_path)
    percents = [int(each) for each in re.findall(r"restoring, (\d+)%", caplog.text)]
    assert percents == sorted(percents)
    assert percents[0] < 50 < percents[-1] <= 100


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def shorten(path):
    path.write_bytes(path.read_bytes()[: list(read_records(path))[-3].end])


HARMS = [
    *((prefix, harm) for prefix in ("rows", "snapshot") for harm in (flip, shorten)),
    *((prefix, lambda path: path.unlink()) for prefix in ("rows", "snapshot", "journal")),
    ("journal", flip),
    ("journal", shorten),  # after it had reached the disk
]


@pytest.mark.parametrize(("prefix", "harm"), HARMS)
def test_damage_stops_the_start_and_a_salvage_keeps_what_is_sound(tmp_path, prefix, harm):
    harm(path := file_named(lay_out("prioritized", tmp_path), prefix))
    before = files(tmp_path)
    with pytest.raises(ReplayError) as caught:
        reopen("prioritized", tmp_path)
    assert_refused_as_damaged(caught.value, path)
    assert files(tmp_path) == before

    whole, salvaged = sound_files("prioritized")[1], reopen("prioritized", tmp_path, salvage=True)
    truth, found = updates_by_step(whole), updates_by_step(salvaged)
    assert len(found) > len(truth) / 2
    assert_as_written("prioritized", salvaged)
    if prefix == "rows":  # the steps after the hole have moved, and their updates with them
        assert all(updates == truth[step] for step, updates in found.items())
    assert not set(salvaged["keys"]) & set(whole["keys"])
    assert reopen("prioritized", tmp_path)["steps"] == salvaged["steps"]
    assert reopen("prioritized", tmp_path)["keys"] == salvaged["keys"]


def test_a_salvage_keeps_the_values_that_sound_steps_share_with_lost_ones(tmp_path):
    flip(file_named(lay_out("uniform", tmp_path), "rows"))
    salvaged, whole = reopen("uniform", tmp_path, salvage=True), sound_files("uniform")[1]
    assert len(whole["keys"]) / 2 < len(salvaged["keys"]) < len(whole["keys"])
    assert_as_written("uniform", salvaged)
    assert reopen("uniform", tmp_path)["bytes"] == salvaged["bytes"]


def a_run_of_billions_of_steps(parts):
    np.frombuffer(parts[1], RUN)["length"][0] = 2**40


def an_unknown_dtype(parts):
    parts[0][:] = parts[0].replace(b"int32", b"intE2")


def a_position_past_int64(parts):
    parts[0][:8] = (2**63).to_bytes(8, "little")


def a_field_that_is_not_there(parts):
    parts[1][:8] = (99).to_bytes(8, "little")


def a_chunk_that_does_not_unpack(parts):
    np.frombuffer(parts[-2], "<i8")[0] -= 1  # the first size of the last field, which is mutable


def too_few_rows(parts):
    del parts[2][-2048:]


@pytest.mark.parametrize(
    ("prefix", "code", "forge", "reason"),
    [
        ("snapshot", Code.OPEN_EPISODES, a_run_of_billions_of_steps, "runs don't add up"),
        ("rows", Code.ROWS, a_run_of_billions_of_steps, "runs don't add up"),
        ("journal", Code.INSERT, a_position_past_int64, "out of range"),
        ("rows", Code.ROWS, a_position_past_int64, "out of range"),
        ("rows", Code.SCHEMA, an_unknown_dtype, "intE2"),
        ("journal", Code.WRITE_BACK, a_field_that_is_not_there, "out of range"),
        ("snapshot", Code.WRITE_BACK, too_few_rows, "reshape"),
        ("rows", Code.ROWS, a_chunk_that_does_not_unpack, "(?i)decompression"),
    ],
)
def test_nonsense_under_a_sound_checksum_is_damage(tmp_path, prefix, code, forge, reason):
    path = file_named(lay_out("episodic", tmp_path), prefix)
    with forging(path) as records:
        forge(next(parts for kind, parts in records if kind == code))
    with pytest.raises(ReplayError, match=reason) as caught:
        reopen("episodic", tmp_path)
    assert_refused_as_damaged(caught.value, path)
    salvaged = reopen("episodic", tmp_path, salvage=True)
    assert_as_written("episodic", salvaged)
    assert len(salvaged["keys"]) > len(sound_files("episodic")[1]["keys"]) / 2


def test_any_change_to_a_file_is_refused_or_leaves_the_steps_as_written():
    rng = random.Random(SEED)
    for _ in range(80):
        check_mutation(rng.randbytes(rng.randint(8, 16)))
