"""A torn end is dropped. Any other damage stops the start, until it is told to salvage."""

import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from replay_client import ReplayError
from replay_server.storage.records import read_records
from tests.storage.damaged import check_mutation, lay_out, reopen, sound_files
from tests.storage.inline import files


def file_named(paths, prefix):
    return next(path for path in paths if path.name.startswith(prefix))


def steps_by_observation(held):
    """Each step's priority and next observation, by its observation."""
    steps = held["steps"].steps
    seen = np.frombuffer(steps.columns[0].plain.data, steps.columns[0].plain.dtype)
    ends = np.cumsum(np.frombuffer(steps.runs.lengths.data, np.int64) + 1) - 1
    acted = np.delete(np.arange(len(seen)), ends)
    pairs = zip(np.frombuffer(steps.priorities.data), seen[acted + 1], strict=True)
    return dict(zip(seen[acted].tolist(), pairs, strict=True))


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
    with pytest.raises(ReplayError, match=f"{re.escape(str(path))}.*--salvage"):
        reopen("prioritized", tmp_path)
    assert files(tmp_path) == before

    whole, salvaged = sound_files("prioritized")[1], reopen("prioritized", tmp_path, salvage=True)
    truth, found = steps_by_observation(whole), steps_by_observation(salvaged)
    assert len(found) > len(truth) / 2
    assert all(following == truth[obs][1] for obs, (_, following) in found.items())
    if prefix == "rows":  # the steps after the hole have moved, and their priorities with them
        assert all(priority == truth[obs][0] for obs, (priority, _) in found.items())
    assert not set(salvaged["keys"]) & set(whole["keys"])
    assert reopen("prioritized", tmp_path)["steps"] == salvaged["steps"]
    assert reopen("prioritized", tmp_path)["keys"] == salvaged["keys"]


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@example(bytes.fromhex("0710df10df7a40fffdffff4a8b07ff4aff"))  # a run of billions of steps
@example(bytes.fromhex("05f6fbfffffff7ff01"))  # a position past int64
@given(st.binary(min_size=8, max_size=16))
def test_no_file_makes_a_start_fail_without_saying_why(data):
    check_mutation(data)
