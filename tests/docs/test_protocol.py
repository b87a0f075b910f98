"""The commands of docs/protocol.md, run by the real grpcurl."""

import base64
import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest

from replay_client import Learner
from tests.support import PATIENCE, ROOT, assert_identical
from tests.support.command import environment, serving
from tests.support.keys import TOKEN

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl"),
]

PAGE = (ROOT / "docs/protocol.md").read_text(encoding="utf-8")
OBS, ACTIONS = np.float32([[1, 2], [3, 4]]), np.uint8([7, 9])


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def array(tensor):
    values = np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"])
    return values.reshape([int(size) for size in tensor["shape"]])


def test_the_page_inserts_and_draws():
    [start], (setup, insert, draw, ragged, health) = blocks("console"), blocks("sh")
    script = "echo ---\n".join([setup, draw, insert, insert, draw, ragged, health])
    with serving(*shlex.split(start)[2:], "--port", 0, REPLAY_TOKEN=TOKEN) as server:
        done = subprocess.run(
            ["bash", "-ec", script],
            env=environment({"REPLAY_ADDRESS": server.address, "REPLAY_TOKEN": TOKEN}),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        with Learner(server.address, token=TOKEN) as learner:
            assert learner.info("replay").inserted == 2
            assert_identical(learner.last("replay"), {"obs": OBS[1], "action": ACTIONS[1]})
            data = learner.sample("rollouts", 2, replace=False).data
            rollouts = dict(zip(data["prompt"], map(list, data["tokens"]), strict=True))
            assert rollouts == {"2 + 2 =": [17, 4, 2], "3 + 3 =": [6]}

    described, early, first, again, late, _, healthy = map(json.loads, done.stdout.split("---"))
    assert [table["name"] for table in described["tables"]] == ["replay", "rollouts"]
    assert "shortfall" in early and "drawn" not in early
    assert [first, healthy] == [json.loads(shown) for shown in blocks("json")]
    assert again == first
    drawn = late["drawn"]
    obs, actions = (array(output["tensor"]) for output in drawn["outputs"])
    rows = np.searchsorted(ACTIONS, actions)
    assert_identical((obs, actions), (OBS[rows], ACTIONS[rows]))
    assert array(drawn["probabilities"]).tolist() == [0.5] * 3
    assert array(drawn["keys"]).dtype == np.int64
