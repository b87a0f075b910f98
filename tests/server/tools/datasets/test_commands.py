"""The two commands, as a user runs them."""

import resource
import subprocess
import sys

import numpy as np
import pytest

from replay_client import Actor
from replay_server import Server, Table
from tests.support import PATIENCE, ROOT, assert_names, episode, python_blocks, run_blocks
from tests.support.command import COMMAND, environment, refusal, run

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-the-tests"


@pytest.fixture(scope="module")
def variables():
    tables = [Table(name, capacity=100_000) for name in ("episodes", "copy", "items", "empty")]
    with Server(tables, shards=2, token=TOKEN) as server:
        with Actor(server.address, token=TOKEN) as actor:
            for number in range(100):
                actor.insert_episode("episodes", episode(number, 3))
        yield {"REPLAY_ADDRESS": server.address, "REPLAY_TOKEN": TOKEN}


def test_both_commands_show_progress_and_say_what_they_did(variables, tmp_path):
    exported = run("export", "episodes", tmp_path / "out", **variables)
    assert_names(exported.stdout, "Exported 100 episodes (300 steps)")
    assert_names(exported.stderr, "Reading", "Writing", "100%")
    (tmp_path / "token").write_text(TOKEN)
    flags = "--address", variables["REPLAY_ADDRESS"], "--token-file", tmp_path / "token"
    imported = run("import", "copy", tmp_path / "out", *flags)
    assert_names(imported.stdout, "Imported 100 episodes (300 steps)")
    assert_names(imported.stderr, "Importing", "100%")
    assert exported.returncode == imported.returncode == 0


def test_refusals_come_without_a_traceback(variables, tmp_path):
    path = tmp_path / "\x1b[2J.npz"
    assert_names(refusal("export", "episode", path, **variables), "Did you mean 'episodes'")
    assert_names(refusal("export", "empty", path, **variables), "no steps")
    assert_names(
        refusal("import", "empty", path, **variables | {"REPLAY_TOKEN": "x" * 20}), "token"
    )
    path.write_text("not an archive")
    message = refusal("import", "empty", path, **variables)
    assert_names(message, r"\x1b[2J.npz", "damaged", "Nothing was imported")


def fails(*command, variables, **options):
    done = subprocess.run(
        command,
        env=environment(variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **options,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize("library", ["minari", "h5py", "PIL"])
def test_a_missing_library_names_the_extra(variables, tmp_path, library):
    code = f"import sys; sys.modules[{library!r}] = None; import replay_server.cli as c; c.main()"
    (tmp_path / "metadata.json").touch()
    for verb, path in ("export", tmp_path / "out"), ("import", tmp_path):
        message = fails(sys.executable, "-c", code, verb, "episodes", path, variables=variables)
        assert "replay-server[minari]" in message
    assert [path.name for path in tmp_path.iterdir()] == ["metadata.json"]


@pytest.mark.parametrize("room", [1000, 50_000], ids=["while reading", "while writing"])
def test_a_full_disk_leaves_nothing_behind(variables, tmp_path, room):
    message = fails(
        *COMMAND,
        *("export", "episodes", tmp_path / "out"),
        variables=variables,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert_names(message, "can't write", "too large", "Nothing was exported")
    assert not list(tmp_path.iterdir())


SIGTERM_IN_A_DESTRUCTOR = """
import signal
import replay_server.cli
from replay_server.tools.datasets import minari_writer

class Unlucky:
    def __init__(self, *_): ...
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

minari_writer._write_array = Unlucky
replay_server.cli.main()
"""


def test_a_signal_stops_an_export_wherever_it_lands(variables, tmp_path):
    command = sys.executable, "-c", SIGTERM_IN_A_DESTRUCTOR, "export", "episodes", tmp_path / "out"
    assert_names(fails(*command, variables=variables), "interrupted", "Nothing was exported")
    assert not list(tmp_path.iterdir())


def test_the_documents_examples_work(variables, tmp_path, minari_root, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "tools.md"
    run("export", "episodes", minari_root / "cartpole-v0", **variables)
    assert len(run_blocks(python_blocks(page, "Episodes: Minari"))["returns"]) == 100

    made = run_blocks(python_blocks(page, "Your own arrays"))
    run("import", "items", "boards.npz", **variables)
    run("export", "items", "items.npz", **variables)
    found = run_blocks(python_blocks(page, "Plain items: .npz"))
    np.testing.assert_array_equal(found["boards"], made["boards"])
