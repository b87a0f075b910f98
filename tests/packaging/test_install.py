"""The distribution, installed with nothing but its dependencies and used outside the checkout."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.command import environment, serving

ROOT = Path(__file__).parents[2]
ROUND_TRIP = """
import sys
import replay_client

assert replay_client.__file__.startswith(sys.prefix), replay_client.__file__
with replay_client.Actor() as actor:
    actor.insert_batch("prioritized", {"x": [7, 7, 7]})
with replay_client.Learner() as learner:
    batch = learner.sample("prioritized", 2, timeout=60)
    learner.update_priorities("prioritized", batch.keys, [1.0, 2.0])
print(batch.data["x"].tolist())
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def wheel(folder):
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


def test_the_server_and_both_clients_work_once_installed(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    for source in wheel, git_url:  # in one environment, since the dependencies take longest
        install_and_use(source, tmp_path)


def install_and_use(source, tmp_path):
    programs = tmp_path / "venv" / "bin"

    def run(program, *args, **variables):
        return subprocess.run(
            [programs / program, *args],
            cwd=tmp_path,
            env=environment(variables),
            capture_output=True,
            text=True,
        )

    def output(*command, **variables):
        done = run(*command, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    output("pip", "uninstall", "--yes", "replay-server")
    output("pip", "install", "--no-compile", source(tmp_path))
    command = [programs / "replay-server"]
    with serving("--port", 0, "--shards", 2, command=command, cwd=tmp_path) as server:
        assert output("python", "-c", ROUND_TRIP, REPLAY_ADDRESS=server.address) == "[7, 7]\n"
        info = json.loads(output("replay-server", "info", "--json", "--address", server.address))
    assert [table["size"] for table in info["tables"]] == [0, 3, 0]
    assert ".[demo]" in run("replay-server", "demo").stderr
