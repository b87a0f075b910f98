"""Datasets that LeRobot wrote, and what its loader read: see fixtures/record_lerobot.py."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from rich.progress import Progress

from replay_client import Actor, Episodes, InvalidInputError, Offsets
from replay_server import Server, Table
from replay_server.tools.datasets import lerobot_cameras, lerobot_reader
from replay_server.tools.datasets.lerobot_folder import Depth
from tests.server.tools.datasets.transfers import Target
from tests.support import (
    PATIENCE,
    ROOT,
    assert_identical,
    assert_names,
    python_blocks,
    raises_naming,
    run_blocks,
)
from tests.support.command import environment, output

INFO, TASKS = "meta/info.json", "meta/tasks.parquet"
DATA, LAST_DATA = (f"data/chunk-000/file-00{n}.parquet" for n in (0, 1))
LIST, LAST_LIST = (f"meta/episodes/chunk-000/file-00{n}.parquet" for n in (0, 1))
TOP = "observation.images.top"
VIDEO, LAST_VIDEO = (f"videos/{TOP}/chunk-000/file-00{n}.mp4" for n in (0, 1))
INDICES = "timestamp", "frame_index", "episode_index", "index", "task_index"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    with tarfile.open(Path(__file__).with_name("fixtures") / "lerobot-0.7.1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def videos(recorded, tmp_path):
    return shutil.copytree(recorded / "videos", tmp_path / "videos")


@pytest.fixture
def images(recorded, tmp_path):
    return shutil.copytree(recorded / "images", tmp_path / "images")


@pytest.fixture(scope="module")
def into():
    """Gives a table by its name. "refusing" stays empty."""
    names = "videos", "images", "h264", "offsets", "refusing", "damaged", "idle"
    tables = [Table(name, capacity=1000) for name in names]
    tables += [Table(n, capacity=1000, jpeg=["obs.observation.images"]) for n in ("jpeg", "demos")]
    with Server(tables) as server, Actor(server.address) as actor:
        yield lambda table: Target(server.address, actor, table)


def loaded(recorded, name, part="rows"):
    with np.load(recorded / f"{name}.npz") as arrays:
        found = {key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(part)}
    return {k: rows.astype(object) if rows.dtype.kind == "U" else rows for k, rows in found.items()}


def every_step(target, **options):
    """Transitions, in the dataset's order."""
    data = target.draw(500, **options)
    indices, firsts = np.unique(data["extras"]["index"], return_index=True)
    assert len(indices) == target.size

    def pick(nest):
        return {k: pick(v) for k, v in nest.items()} if isinstance(nest, dict) else nest[firsts]

    return pick(data)


def read(path):
    return [each.data for each in lerobot_reader.read(path, Progress(disable=True)).portions]


def edit_info(folder, **changes):
    info = json.loads((folder / INFO).read_text())
    info["features"] |= changes.pop("features", {})
    info["features"] = {key: each for key, each in info["features"].items() if each}
    (folder / INFO).write_text(json.dumps(info | changes))


def edit_table(path, change, **options):
    pq.write_table(change(pq.read_table(path)), path, **options)


def set_cell(path, column, row, value):
    def change(table):
        values = table[column].to_pylist()
        values[row] = value
        return table.set_column(table.column_names.index(column), column, pa.array(values))

    edit_table(path, change)


def rename(folder, **names):
    """Of features that are in the Parquet files."""
    features = json.loads((folder / INFO).read_text())["features"]
    edit_info(folder, features=dict.fromkeys(names) | {v: features[k] for k, v in names.items()})
    for name in DATA, LAST_DATA:
        edit_table(folder / name, lambda table: table.rename_columns(names))


@pytest.mark.parametrize("name", ["videos", "h264", "images"])
def test_every_step_is_what_lerobots_loader_gives(recorded, into, name):
    rows = loaded(recorded, name)
    count, episodes = len(rows["index"]), rows["episode_index"]
    assert f"{episodes[-1] + 1} episodes ({count} steps)" in into(name).take(recorded / name)
    data = every_step(into(name))

    obs = {key: rows.pop(key) for key in list(rows) if key.startswith(("observation.", "task"))}
    rows["task_index"] = obs.pop("task_index")
    last = np.append(np.diff(episodes) != 0, True)
    assert_identical(data["obs"], obs)
    following = np.arange(count) + ~last  # the last frame follows itself
    assert_identical(data["next_obs"], {key: each[following] for key, each in obs.items()})
    if name == "images":
        action = {part: rows.pop(f"action.{part}") for part in ("arm", "gripper")}
        reward, terminated = np.zeros(count, np.float32), np.zeros(count, bool)
    else:
        action, reward = rows.pop("action"), rows.pop("next.reward")
        terminated = last & np.isin(episodes, [0, 1, 3])
    assert_identical(data["action"], action)
    assert_identical(data["reward"], reward)
    assert_identical(data["terminated"], terminated)
    assert_identical(data["truncated"], last & ~terminated)
    assert_identical(data["extras"], rows)


def test_offsets_give_what_delta_timestamps_give(recorded, into):
    (target := into("offsets")).take(recorded / "videos")
    windows, is_pad = (loaded(recorded, "videos", part) for part in ("windows", "is_pad"))
    offsets = loaded(recorded, "videos", "offsets")
    state = "observation.state"
    paths = {TOP: f"obs.{TOP}", state: f"obs.{state}", "action": "action", "next.reward": "reward"}
    asked = {path: offsets[key] for key, path in paths.items()}
    view = Offsets(asked | {"extras.index": 0, "extras.timestamp": offsets[state]})
    data = every_step(target, view=view)

    values = data["obs"] | {"action": data["action"], "next.reward": data["reward"]}
    assert_identical(values, windows)
    for key in TOP, "action", "next.reward":
        assert_identical(~data["mask"][paths[key]], is_pad[key])
    # The one difference, and the way around it.
    rows = loaded(recorded, "videos")
    left = np.bincount(rows["episode_index"])[rows["episode_index"]] - rows["frame_index"]
    is_copy = offsets[state] == left[:, None]
    assert is_copy.any() and is_pad[state][is_copy].all()
    assert_identical(data["mask"][paths[state]], ~is_pad[state] | is_copy)
    assert_identical(~data["mask"]["extras.timestamp"], is_pad[state])


def test_a_table_can_keep_the_cameras_as_jpegs(recorded, into):
    (target := into("jpeg")).take(recorded / "videos")
    obs, rows = every_step(target)["obs"], loaded(recorded, "videos")
    assert 0 < np.abs(obs[TOP].astype(int) - rows[TOP]).mean() < 3
    assert_identical(obs["observation.depth"], rows["observation.depth"])


def test_every_depth_code_means_what_it_does_in_lerobot(recorded):
    linear = {"video.depth_min": 0.2, "video.depth_max": 3, "video.use_log": False}
    with np.load(recorded / "depths.npz") as depths:
        for name, info in ("default", {}), ("linear", linear):
            found = lerobot_cameras._depths_by_code(Depth.model_validate(info))
            assert_identical(found.ravel(), depths[name])


@pytest.mark.parametrize("name", ["videos", "h264"])
def test_timestamps_choose_the_frames_wherever_an_episode_starts(recorded, tmp_path, name):
    folder = shutil.copytree(recorded / name, tmp_path / name)
    set_cell(folder / LIST, f"videos/{TOP}/from_timestamp", 0, 3 / 30)
    set_cell(folder / LIST, f"videos/{TOP}/from_timestamp", 1, 1 / 30)
    set_cell(folder / DATA, "timestamp", 1, 0.4 / 30)
    set_cell(folder / DATA, "timestamp", 2, 3.6 / 30)
    first, second, *_ = read(folder)
    frames = loaded(recorded, name)[TOP]
    assert_identical(first["obs"][TOP][:4], frames[[3, 3, 7, 6]])
    assert_identical(second["obs"][TOP][:7], frames[1:8])


def test_a_hugging_face_cache_of_links_is_read(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snapshot, blobs = Path("file: é%d/snapshots/main"), tmp_path / "blobs"
    blobs.mkdir()
    for number, file in enumerate((recorded / "videos").rglob("*.*")):
        if file.is_file():
            link = snapshot / file.relative_to(recorded / "videos")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shutil.copy(file, blobs / str(number)))
    assert_identical(read(snapshot), read(recorded / "videos"))


def test_what_other_writers_do_differently_changes_nothing(recorded, videos):
    def as_lists(table):
        rewards = pa.array([[each] for each in table["next.reward"].to_pylist()])
        table = table.drop_columns("next.reward").append_column("next.reward", rewards)
        return table.append_column("undeclared", table["index"])

    edit_table(videos / DATA, as_lists, row_group_size=4)  # so episodes straddle the groups
    edit_table(videos / TASKS, lambda table: table.rename_columns({"task": "__index_level_0__"}))
    set_cell(videos / LAST_LIST, "data/file_index", 0, 7)  # LeRobot's loader doesn't use it
    (videos / "data/chunk-000/._file-000.parquet").write_text("from macOS")
    edit_info(videos, fps=30.0, features={TOP: {"dtype": "video", "shape": [3, 32, 48]}})
    (videos / INFO).write_text((videos / INFO).read_text(), encoding="utf-8-sig")
    assert_identical(read(videos), read(recorded / "videos"))


def test_a_whole_action_leaves_its_parts_to_the_extras(images):
    for old, new in ("action.arm", "actions"), ("actions", "action"):
        rename(images, **{old: new})
        episode = read(images)[0]
        assert episode["action"].shape == (3, 2)
        assert episode["extras"].keys() == {"action.gripper", "note", *INDICES}


def test_a_time_limit_is_no_termination(videos):
    rename(videos, **{"next.success": "next.truncated"})
    set_cell(videos / DATA, "next.done", 4, True)
    episodes = read(videos)
    assert [each["terminated"][-1] for each in episodes] == [False, True, False, True, False]


def test_no_action_is_needed_and_what_has_no_place_is_listed(images, into):
    language = {"language_events": {"dtype": "language", "shape": [1]}}
    edit_info(images, features={"action.arm": None, "action.gripper": None} | language)
    assert "Left out: language_events." in into("idle").take(images)
    assert into("idle").draw(1, view=Episodes())["action"] == {}


def cut(name, lost):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-lost])


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def remove(name):
    return lambda folder: (folder / name).unlink()


def info(**changes):
    return lambda folder: edit_info(folder, **changes)


def cell(name, *where_and_what):
    return lambda folder: set_cell(folder / name, *where_and_what)


def other_camera(folder):
    shutil.copy(folder / LAST_VIDEO.replace("top", "wrist"), folder / LAST_VIDEO)


def without_codec(folder):
    whole = (folder / VIDEO).read_bytes()
    (folder / VIDEO).write_bytes(whole[: whole.index(b"stsd") - 4])


def without_action(folder):
    edit_table(folder / LAST_DATA, lambda table: table.drop_columns("action"))


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
NAN_DEPTH = {
    "dtype": "video",
    "shape": [32, 32, 1],
    "info": {"is_depth_map": True, "video.depth_min": np.nan},
}
START = f"videos/{TOP}/from_timestamp"
FAULTS = {
    "v2.1": (info(codebase_version="v2.1"), "earlier layout v2.1", "convert_dataset_v21_to_v30"),
    "v4": (info(codebase_version="v4.0"), "'v4.0'", "only v3"),
    "lance": (info(storage_format="lance"), "'lance'", "Parquet and MP4"),
    "empty": (info(total_episodes=0), "no episodes"),
    "no rate": (info(fps=0), INFO, "fps", "greater than 0"),
    "no depth": (info(features={"observation.depth": NAN_DEPTH}), INFO, "depth_min", "finite"),
    "no timestamps": (info(features={"timestamp": None}), INFO, "lack 'timestamp'"),
    "no video path": (info(video_path=None), "video_path", "empty"),
    "path up": (info(video_path=f"../videos/{VIDEO}"), "outside the dataset's folder"),
    "path from root": (lambda f: edit_info(f, video_path=str(f / VIDEO)), "outside"),
    "path with attribute": (info(video_path="{video_key.upper}"), "{video_key.upper}", "missing"),
    "other JSON": (write(INFO, "[]"), INFO, "not LeRobot's"),
    "cut JSON": (cut(INFO, 10), INFO, "damaged"),
    "no info": (remove(INFO), INFO, "missing"),
    "no tasks": (remove(TASKS), TASKS, "missing"),
    "no last list": (remove(LAST_LIST), "5 episodes (25 steps)", "3 episodes (15 steps)"),
    "no first list": (remove(LIST), "episode 3 where episode 0 is due", "downloaded"),
    "no first data": (remove(DATA), DATA, "missing", "downloaded"),
    "no last data": (remove(LAST_DATA), LAST_DATA, "missing", "downloaded"),
    "no video": (remove(LAST_VIDEO), LAST_VIDEO, "missing", "downloaded"),
    "data pointer": (write(LAST_DATA, POINTER), LAST_DATA, "git lfs pull"),
    "video pointer": (write(LAST_VIDEO, POINTER), LAST_VIDEO, "git lfs pull"),
    "cut data": (cut(LAST_DATA, 1), LAST_DATA, "cut off"),
    "cut last frame": (cut(LAST_VIDEO, 1), LAST_VIDEO, "episode 4", "no frame at 0.300 s"),
    "cut header": (cut(LAST_VIDEO, 1200), LAST_VIDEO, "cut off"),
    "cut before the codec": (without_codec, VIDEO, "cut off"),
    "empty video": (write(LAST_VIDEO, ""), LAST_VIDEO, "cut off"),
    "playlist": (write(VIDEO, "ffconcat version 1.0\nfile file-001.mp4\n"), VIDEO, "no MP4"),
    "other size": (other_camera, LAST_VIDEO, "(32, 32)", "(32, 48)"),
    "late start": (cell(LAST_LIST, START, 1, 5 / 30), "episode 4", "no frame at 0.333 s"),
    "never encoded": (cell(LAST_LIST, START, 1, None), "episode 4", START, "finalize()"),
    "no time": (cell(LAST_DATA, "timestamp", 9, np.nan), "episode 4", "no frame at nan s"),
    "other length": (cell(LAST_LIST, "length", 1, 5), LAST_DATA, "episode 4 has 6 rows", "5"),
    "unknown task": (cell(LAST_DATA, "task_index", 9, 3), "episode 4", "is 3", "3 tasks"),
    "null": (cell(LAST_DATA, "action", 9, [1.0, None]), "episode 4", "action", "missing"),
    "other shape": (cell(LAST_DATA, "action", 9, [1.0]), "episode 4", "action", "(2,)"),
    "no column": (without_action, LAST_DATA, "no column 'action'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_before_anything_is_inserted(videos, into, fault):
    damage, *facts = FAULTS[fault]
    damage(videos)
    with raises_naming(InvalidInputError, *facts, "Nothing was imported"):
        into("refusing").take(videos)
    assert into("refusing").size == 0


def test_a_recording_that_was_never_finalized_is_refused(recorded, into):
    with raises_naming(InvalidInputError, DATA, "unfinished", "finalize()", "Nothing was"):
        into("refusing").take(recorded / "unfinalized")


def test_a_folder_above_the_dataset_is_refused(recorded, into):
    with raises_naming(InvalidInputError, "no LeRobot dataset", INFO, "snapshots/"):
        into("refusing").take(recorded)


def test_a_picture_that_cannot_be_decoded_stops_the_import_at_its_episode(images, into):
    set_cell(images / LAST_DATA, TOP, 1, {"bytes": b"\x89PNG", "path": ""})
    with raises_naming(InvalidInputError, "episode 2", TOP, "damaged", "The first 2 episodes"):
        into("damaged").take(images)
    assert into("damaged").size == 5


def test_an_image_is_never_taken_from_a_path(images, tmp_path):
    Image.new("RGB", (12, 8)).save(tmp_path / "outside.png")
    set_cell(images / DATA, TOP, 1, {"bytes": None, "path": str(tmp_path / "outside.png")})
    with raises_naming(InvalidInputError, "episode 0", TOP, "frame 1 has no picture"):
        read(images)


def test_an_image_of_another_shape_is_not_broadcast(images, tmp_path):
    Image.new("L", (12, 8)).save(grey := tmp_path / "grey.png")
    set_cell(images / DATA, TOP, 1, {"bytes": grey.read_bytes(), "path": ""})
    with raises_naming(InvalidInputError, "frame 1", "(8, 12, 1)", "(8, 12, 3)"):
        read(images)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pyarrow", "av", "PIL"])
def test_a_missing_library_names_the_extra(recorded, into, library):
    code = f"import sys; sys.modules[{library!r}] = None; import replay_server.cli as c; c.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "import", "refusing", recorded / "videos"],
        env=environment({"REPLAY_ADDRESS": into("refusing").address}),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert_names(done.stderr, "replay-server[lerobot]")


def test_the_manuals_example_works(recorded, into, tmp_path, monkeypatch):
    page, address = ROOT / "docs" / "tools.md", into("demos").address
    [command] = re.findall(r"^replay-server (import .*lerobot.*)", page.read_text("utf-8"), re.M)
    *words, path = shlex.split(command.replace("~", str(tmp_path)))
    shutil.copytree(recorded / "videos", path)
    assert "Imported 5 episodes (25 steps)" in output(*words, path, REPLAY_ADDRESS=address)
    monkeypatch.setenv("REPLAY_ADDRESS", address)
    found = run_blocks(python_blocks(page, "Episodes: LeRobot"))
    assert found["pictures"].shape == (64, 2, 32, 48, 3)
    assert not found["action_is_pad"][:, 0].any() and found["action_is_pad"][:, 7:].all()
