"""The commands that are only clients, on a system that lacks what Windows lacks."""

import subprocess
import sys

import pytest

from tests.support import PATIENCE

SCRIPT = """
import mmap, os, signal, socket, sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
del signal.SIGHUP, signal.SIGKILL, signal.pthread_sigmask, os.sysconf
del socket.AF_UNIX, socket.MSG_DONTWAIT, socket.MSG_NOSIGNAL, socket.SO_PEERCRED, mmap.MAP_PRIVATE

from replay_server.cli import main

address, table, file = sys.argv[1:]
os.environ["REPLAY_ADDRESS"] = address
for command in (
    ["info"], ["top", "--once", "--interval", "0.05"], ["peek", table],
    ["export", table, file], ["import", table, file], ["--help"],
):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, (command, stop.code)
"""


@pytest.mark.layouts(1)
@pytest.mark.slow
def test_client_commands_run_without_posix(server, table, actor, tmp_path):
    actor.insert(table, 1)
    actor.flush()
    command = [sys.executable, "-c", SCRIPT, server.address, table, tmp_path / "steps.npz"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert actor.info(table).size == 2
