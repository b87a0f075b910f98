"""`replay-server peek`."""

import re
import sys

import numpy as np
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

from replay_client import Actor, InvalidInputError, Ragged, ReplayError
from replay_server import Server, Table
from replay_server.cli import make_app
from replay_server.tools.peek import episode, pages
from replay_server.tools.peek.fields import Summary
from replay_server.tools.peek.frames import as_frames
from tests.support.command import output
from tests.support.monitoring import ODD_NAME, ODD_NAME_SHOWN

pytestmark = pytest.mark.layouts(2)


@pytest.fixture
def peek(server, table, actor):
    def run(*args):
        actor.flush()
        command = ["peek", table, "--address", server.address, *map(str, args)]
        done = CliRunner().invoke(make_app(), command, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output

    return run


def fields(text):
    """Each field's cells, by heading."""
    headings, *rows = (re.split(r" {2,}", line) for line in text.splitlines()[1:])
    return {cells[0]: dict(zip(headings, cells, strict=False)) for cells in rows}


def frames_in(file, mode="L"):
    with Image.open(file) as gif:
        return np.stack([np.array(frame.convert(mode)) for frame in ImageSequence.Iterator(gif)])


def shades(file):
    return frames_in(file)[:, 0, 0].tolist()


def grey(shade, side=128):
    return np.full((side, side), shade, np.uint8)


def play(writer, observations, ends=True):
    writer.reset(observations[0])
    for number, obs in enumerate(observations[1:], 2):
        writer.step(0, obs, 1.0, ends and number == len(observations), False)


def test_statistics_are_of_the_finite_values_and_nothing_is_counted(peek, table, actor, learner):
    batch = {
        "x": np.array([1, 3, np.nan, np.inf, -np.inf, np.nan, 5, 7], np.float32),
        "id": np.arange(8) + 2**60,
        "done": np.arange(8) < 2,
        "none": np.zeros((8, 0)),
    }
    actor.insert_batch(table, batch)
    actor.flush()
    before = learner.info(table)
    seen = fields(peek())
    assert list(seen["item['x']"].values())[1:] == "float32 () 1 7 4 2.2361 2 2".split()  # noqa: SIM905
    assert seen["item['id']"]["max"] == str(2**60 + 7)
    assert seen["item['done']"]["mean"] == "0.25"
    assert seen["item['none']"]["mean"] == "-"
    assert learner.info(table) == before


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64", "bool", "complex64"])
def test_pieces_add_up_to_the_statistics_of_the_whole(dtype):
    values = (np.random.default_rng(0).random(200_000) * np.arange(200_000) // 1000).astype(dtype)
    summary = Summary()
    for piece in np.split(values, [1, 10, 150_000]):
        summary.add(piece)
    exact = np.abs(values).astype(np.float64)
    expected = (exact.min(), exact.max(), exact.mean(), exact.std())
    assert (summary.least, summary.most, summary.mean, summary.std) == pytest.approx(expected)


def test_a_large_table_is_read_in_part_from_end_to_end(peek, table, actor, monkeypatch):
    monkeypatch.setattr(pages, "_SPREAD_PAGES", 4)
    actor.insert_batch(table, {"n": np.arange(80), "big": np.zeros((80, 200_000), np.uint8)})
    text = peek()
    assert "From 40 steps" in text
    assert [fields(text)["item['n']"][end] for end in ("min", "max")] == ["0", "79"]
    assert "From" not in (text := peek("--all"))
    assert fields(text)["item['n']"]["mean"] == "39.5"


def test_each_observation_of_an_episode_counts_once(peek, table, actor):
    observations = [np.full(2**18 + 1, np.nan, np.float16)] * 11  # three to a page
    play(actor.writer(table), observations)
    assert fields(peek())["obs"]["NaN"] == f"{11 * (2**18 + 1):,}"


def test_an_empty_table_has_no_fields_and_no_episode(peek, table, tmp_path):
    assert peek() == f"{table}: uniform, 0 steps in 0 bytes\n"
    with pytest.raises(InvalidInputError, match="nothing yet"):
        peek("--gif", tmp_path / "a.gif")


@pytest.mark.layouts(1)
def test_the_gif_is_the_last_episode_to_finish_among_many_side_by_side(
    peek, table, actor, tmp_path
):
    def observations(step):
        return np.stack([grey(60 * env + step, side=256) for env in range(4)])

    writer = actor.writer(table, num_envs=4, autoreset="next_step")
    writer.reset(observations(0))
    for step in range(1, 50):  # several pages
        ended = np.array([step == 10, step == 30, False, False])
        writer.step(np.zeros(4), observations(step), np.zeros(4), ended, np.zeros(4, bool))
    assert "from step 0 of a finished episode" in peek("--gif", tmp_path / "a.gif")
    assert shades(tmp_path / "a.gif") == list(range(60, 91))


@pytest.mark.layouts(1)
@pytest.mark.table(capacity=10)
def test_an_episode_that_goes_on_is_saved_as_far_as_it_is_held(peek, table, actor, tmp_path):
    writer = actor.writer(table)  # held, or its episode would be truncated
    play(writer, [grey(shade) for shade in range(26)], ends=False)
    assert "from step 15 of an unfinished episode" in peek("--gif", tmp_path / "a.gif")
    assert shades(tmp_path / "a.gif") == list(range(15, 26))


def test_a_long_episode_is_cut_to_its_end(peek, table, actor, tmp_path, monkeypatch):
    monkeypatch.setattr(episode, "MAX_FRAMES", 5)
    play(actor.writer(table), [grey(shade) for shade in range(20)])
    assert "5 frames of obs, from step 15" in peek("--gif", tmp_path / "a.gif")
    assert shades(tmp_path / "a.gif") == list(range(15, 20))


@pytest.mark.table(kind="episodic")
def test_a_nested_observation_gives_its_largest_picture_or_the_one_named(
    peek, table, actor, tmp_path
):
    colours = np.uint8([[255, 0, 0], [0, 200, 50]])
    cameras = np.broadcast_to(colours[:, :, None, None], (2, 3, 130, 140))
    steps = [{"joints": np.ones(7), "eyes": (grey(9 + n, 4), cameras[n])} for n in range(2)]
    play(actor.writer(table), steps)
    file = tmp_path / "a.gif"
    peek("--gif", file)
    np.testing.assert_array_equal(frames_in(file, "RGB"), np.moveaxis(cameras, 1, 3))
    peek("--gif", file, "--field", "obs['eyes'][0]")
    np.testing.assert_array_equal(frames_in(file), [grey(9), grey(10)])
    with pytest.raises(InvalidInputError, match=r"not .* a picture.*obs\['joints'\] \(7,\)"):
        peek("--gif", file, "--field", "obs['joints']")
    with pytest.raises(ReplayError, match=r"cannot write .*No such file"):
        peek("--gif", tmp_path / "missing/a.gif")


GREY = np.random.default_rng(0).integers(256, size=(2, 20, 30), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(2, 20, 30, 3), dtype=np.uint8)
PLANES = np.moveaxis(COLOUR, 3, 1)


def newest_of_four(pictures, axis):
    return np.stack([pictures // 2] * 3 + [pictures], axis)


LAYOUTS = {
    "grey": (GREY, GREY),
    "one channel last": (GREY[..., None], GREY),
    "one channel first": (GREY[:, None], GREY),
    "grey stack first": (newest_of_four(GREY, 1), GREY),
    "grey stack last": (newest_of_four(GREY, 3), GREY),
    "grey stack with a channel": (newest_of_four(GREY[..., None], 1), GREY),
    "colour": (COLOUR, COLOUR),
    "colour first": (PLANES, COLOUR),
    "colour stack": (newest_of_four(COLOUR, 1), COLOUR),
    "stack of colour first": (newest_of_four(PLANES, 1), COLOUR),
    "colours end to end": (np.concatenate([PLANES // 2, PLANES], 1), COLOUR),
    "from 0 to 1": (np.float32(COLOUR / 255), COLOUR),
    "from -1 to 1": (np.array([[[-1, 1], [np.nan, 0.6]]]), [[[0, 255], [128, 204]]]),
    "huge": (np.array([[[-1e308, 1e308], [1e308, 1e308]]]), [[[0, 255], [255, 255]]]),
    "flags": (GREY > 99, (GREY > 99) * 255),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_common_layouts_become_pictures(name):
    observations, expected = LAYOUTS[name]
    np.testing.assert_array_equal(as_frames(observations), expected)


def test_plain_items_make_no_gif(peek, table, actor, tmp_path):
    actor.insert(table, grey(0))
    with pytest.raises(InvalidInputError, match="plain items"):
        peek("--gif", tmp_path / "a.gif")
    assert not list(tmp_path.iterdir())


def test_without_pillow_the_extra_is_named(peek, table, actor, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.delitem(sys.modules, "replay_server.tools.peek.gif", raising=False)
    play(actor.writer(table), [grey(0), grey(1)])
    with pytest.raises(ReplayError, match=r"replay-server\[gif\]"):
        peek("--gif", tmp_path / "a.gif")


def test_names_stay_text_and_choose_no_path(tmp_path):
    file = tmp_path / "[b]\x1b[2J\n.png"
    with Server([Table(ODD_NAME)]) as server:
        with Actor(server.address) as actor:
            play(actor.writer(ODD_NAME), [{ODD_NAME: grey(shade)} for shade in range(3)])
        text = output("peek", ODD_NAME, "--gif", file, "--address", server.address)
    assert text.startswith(f"{ODD_NAME_SHOWN}: uniform, 2 steps of 1 episode in")
    assert f"obs[{ODD_NAME!r}]" in fields(text)
    assert (len(text.splitlines()), "\x1b" in text) == (6, False)
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes().startswith(b"GIF")


def test_fields_that_vary_show_their_lengths_and_text_stays_text(peek, table, actor):
    text = "[red]\x1b[2J\x9b\u202e\n" + "x" * 100
    tokens = Ragged([np.float32([[1, 2], [3, np.nan]]), np.zeros((0, 2), np.float32)])
    actor.insert_batch(table, {"say": [text, ""], "blob": [b"\x1b\xff", b""], "tokens": tokens})
    shown = peek()
    assert all(line.isprintable() for line in shown.split("\n"))
    sample = r"'[red]\x1b[2J\x9b\u202e\n" + "x" * 48 + "'..."
    assert shown.splitlines()[-3:] == [
        f"item['say']: 0 to 112 characters, 56.0 on average, such as {sample}",
        r"item['blob']: 0 to 2 bytes, 1.0 on average, such as b'\x1b\xff'",
        "item['tokens']: 0 to 2 entries, 1.0 on average",
    ]
    cells = fields(shown)["item['tokens']"]
    assert [cells[name] for name in ("shape", "max", "mean", "NaN")] == ["(any, 2)", "3", "2", "1"]


@pytest.mark.table(jpeg=["obs.front"], ragged=["obs.cloud"])
def test_a_jpeg_camera_needs_simplejpeg_only_to_be_decoded(
    peek, server, table, actor, tmp_path, monkeypatch
):
    cloud = np.zeros((1, 200, 200), np.uint8)
    play(actor.writer(table), [{"front": grey(n), "cloud": cloud, "task": "go"} for n in (8, 80)])
    for options in [], ["--field", "obs.front"]:
        assert fields(peek("--gif", tmp_path / "a.gif", *options))["obs['front']"]["max"] == "80"
        assert shades(tmp_path / "a.gif") == [8, 80]

    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    assert re.search(r"JPEGs of \d+ to \d+ bytes.*replay-server\[jpeg\]", peek())
    with pytest.raises(InvalidInputError, match=r"replay-server\[jpeg\]"):
        peek("--gif", tmp_path / "b.gif")
    for command in ["info"], ["top", "--once", "--interval", "0.05"]:
        assert table in output(*command, "--address", server.address)


def test_a_gif_skips_no_step_when_pages_differ_in_length(peek, table, actor, tmp_path):
    rng = np.random.default_rng(0)
    sizes = [0] * 20 + [700_000] * 10 + [0] * 10 + [700_000] * 5
    seen = [{"camera": grey(n, 8), "log": rng.bytes(size)} for n, size in enumerate(sizes)]
    play(actor.writer(table), seen)
    peek("--gif", tmp_path / "a.gif")
    assert shades(tmp_path / "a.gif") == list(range(len(sizes)))
