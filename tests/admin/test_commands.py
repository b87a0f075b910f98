"""`replay-server table` and `replay-server checkpoint`."""

import os
import pty
import subprocess

import pytest

from replay_client import Actor, Admin
from replay_client.reading import table_spec
from tests.admin.test_tables import fill
from tests.support import PATIENCE, assert_names
from tests.support.command import COMMAND, output, refusal, serving
from tests.support.keys import ADMIN_TOKEN, TOKEN
from tests.support.shards import stored_items

pytestmark = pytest.mark.layouts(1)


def answered(answer, *args):
    """Runs a command on a terminal."""
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, f"{answer}\n".encode())
        return subprocess.run(
            [*COMMAND, *args], stdin=terminal, capture_output=True, text=True, timeout=PATIENCE
        )
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_every_setting_is_a_flag(admin, server):
    at = "--address", server.address
    stages = "--stages", "none", "--stages", "b"
    output("table", "create", "q", "--kind", "queue", *stages, "--max-started", "1_000", *at)
    assert (table_spec(admin, "q").stages, table_spec(admin, "q").max_started) == (
        ("none", "b"),
        1000,
    )
    output("table", "alter", "q", "--max-started", "none", "--lease", "2.5", *at)
    assert (table_spec(admin, "q").max_started, table_spec(admin, "q").lease) == (0, 2.5)
    assert_names(refusal("table", "alter", "q", "--capacity", "lots", *at), "capacity", "lots")


def test_a_table_typed_as_for_serve_is_not_taken_for_a_name(admin, server):
    args = "table", "create", "extra:prioritized:100", "--address", server.address
    assert_names(refusal(*args), "extra:prioritized:100", "--kind", "--capacity")
    assert "extra:prioritized:100" not in admin.tables()
    output(*args, "--kind", "uniform")
    assert "extra:prioritized:100" in admin.tables()


@pytest.mark.parametrize(
    ("command", "left"),
    [(["clear"], [0]), (["drop"], []), (["alter", "--capacity", "2"], [2])],
    ids=["clear", "drop", "alter"],
)
def test_a_command_asks_before_it_destroys(admin, table, server, actor, command, left):
    def sizes():
        return [admin.info(name).size for name in admin.tables()]

    fill(actor, table, range(5))
    args = "table", *command, table, "--address", server.address
    assert_names(refusal(*args), "5 steps", "--yes")
    declined = answered("n", *args)
    assert (declined.returncode, sizes()) == (1, [5])
    assert answered("y", *args).returncode == 0
    assert sizes() == left


@pytest.mark.slow
def test_a_locked_server_is_checkpointed_and_restored(tmp_path):
    (token_file := tmp_path / "admin.txt").write_text(f"\ufeff{ADMIN_TOKEN}\r\n")
    (config := tmp_path / "replay.toml").write_text(
        'admin_token_file = "admin.txt"\ndata_dir = "d"'
    )
    flags = "--config", config, "--port", 0
    with serving(*flags, REPLAY_TOKEN=TOKEN) as server:
        actors = {"REPLAY_ADDRESS": server.address, "REPLAY_TOKEN": TOKEN}
        admins = actors | {"REPLAY_ADMIN_TOKEN": ADMIN_TOKEN}
        with Actor(server.address, token=TOKEN) as actor:
            fill(actor, "uniform", range(3))
        assert_names(refusal("checkpoint", "a [b]", **actors), "admin token")
        assert_names(refusal("table", "clear", "uniform", "--yes", **actors), "admin token")
        for name in "a [b]", "other":
            output("checkpoint", name, "--token-file", token_file, **actors)
        assert_names(refusal("checkpoint", "other", "--remove", **admins), "--yes")
        output("checkpoint", "other", "--remove", "--yes", **admins)
        [line] = output("checkpoint", **admins).splitlines()
        assert line.endswith("kB  a [b]")
        output("table", "drop", "uniform", "--yes", **admins)
        assert "uniform" not in output("info", **actors)
    with serving(*flags, "--restore", "a [b]") as server:
        assert stored_items(server.addresses, "uniform") == [0, 1, 2]
        with Admin(server.address, token=ADMIN_TOKEN) as admin:
            assert admin.checkpoints() == ["a [b]", "before-a [b]"]
