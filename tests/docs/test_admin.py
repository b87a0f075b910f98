"""The code in docs/admin.md runs as shown."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from replay_client import Actor
from tests.support import PATIENCE, ROOT, python_blocks, run_blocks
from tests.support.command import environment, output, serving
from tests.support.markdown import section
from tests.support.shards import stored_items

PAGE = ROOT / "docs" / "admin.md"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(heading, language):
    return re.findall(f"```{language}\n(.*?)```", section(PAGE, heading), re.DOTALL)


def shell(script, **variables):
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], env=environment(variables), check=True, timeout=PATIENCE)


def test_the_first_example():
    names = run_blocks(python_blocks(PAGE)[:1])
    assert (names["deleted"], names["size"]) == (1, 499)


def test_the_model_and_the_replay_resume_together():
    names = run_blocks(python_blocks(PAGE, "Resume the model and the replay together"))
    assert names["sizes"] == [300, 500]
    assert [names["train"](100), names["train"](100)] == [500, 500]  # Two crashes in a row.


@pytest.mark.slow
def test_the_commands():
    with serving("--table", "replay:prioritized:100", "--data-dir", "data", "--port", 0) as server:
        [script] = blocks("From a terminal", "console")
        for line in script.splitlines():
            _, *args = shlex.split(line, comments=True)
            asks = {"clear", "drop", "--remove"} & set(args)
            assert output(*args, *["--yes"] * len(asks), REPLAY_ADDRESS=server.address)


@pytest.mark.slow
def test_a_backup_and_a_larger_cluster_have_every_step():
    Path("replay.toml").write_text("[tables.replay]\ncapacity = 1000")
    back_up, grow = blocks("Recipes", "sh")
    with serving(
        "--config", "replay.toml", "--shards", 2, "--data-dir", "data", "--port", 0
    ) as old:
        with Actor(old.address) as actor:
            for item in range(100):
                actor.insert("replay", item)
        shell(back_up, REPLAY_ADDRESS=old.address)
    shell(grow)
    for line, shards in zip(blocks("Recipes", "console"), (2, 8), strict=True):
        with serving(*shlex.split(line)[2:], "--port", 0) as new:
            assert len(new.addresses) == shards
            assert stored_items(new.addresses, "replay") == list(range(100))
