"""The pods' rendered command, as plain processes. Folders stand for volumes, a file for DNS."""

import os
import sys
from pathlib import Path

import pytest

from tests.deploy.manifests import needs, render
from tests.deploy.training import Training
from tests.support import PATIENCE, assert_names
from tests.support.keys import ADMIN_TOKEN, TOKEN
from tests.support.network import Network

pytestmark = [pytest.mark.slow, pytest.mark.netns, pytest.mark.timeout(300), needs("kubectl")]

PROBE = """
import sys, urllib.request, grpc
host, health, metrics = sys.argv[1:]
with grpc.insecure_channel(f"{host}:{health}", [("grpc.enable_http_proxy", 0)]) as channel:
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", 30) == bytes([8, 1])
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
assert b"replay_" in direct.open(f"http://{host}:{metrics}/metrics").read()
"""


class Pods:
    def __init__(self, folder, replicas):
        self._folder, objects = folder, render(folder, replicas)
        self.template = objects["StatefulSet"]["spec"]["template"]
        [self.container] = self.template["spec"]["containers"]
        self._files = {"config": objects["ConfigMap"]["data"], "token": {"token": TOKEN}}

    def command(self, index):
        """With each mount's path changed to that of a folder."""
        command = self.container["command"] + self.container["args"]
        for mount in self.container["volumeMounts"]:
            (volume := self._folder / f"{mount['name']}-{index}").mkdir(exist_ok=True)
            for name, text in self._files.get(mount["name"], {}).items():
                (volume / name).write_text(text)
            command = [part.replace(f"={mount['mountPath']}", f"={volume}") for part in command]
        return command

    def variables(self, index):
        fields = {"metadata.name": f"replay-{index}", "metadata.namespace": "training"}
        secrets = {"replay-admin-token": ADMIN_TOKEN}

        def value_from(fieldRef=None, secretKeyRef=None):
            return fields[fieldRef["fieldPath"]] if fieldRef else secrets[secretKeyRef["name"]]

        variables = {
            each["name"]: each.get("value") or value_from(**each["valueFrom"])
            for each in self.container["env"]
        }
        return variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def start(self, index, host):
        return host.serve(*self.command(index), **self.variables(index))


def own_name(index):
    return f"replay-{index}.replay.training.svc"


def test_pods_find_each_other_and_a_replaced_one_keeps_its_data(tmp_path):
    pods = Pods(tmp_path, replicas=2)
    with Network(tmp_path) as network:
        first, second, spare = map(network.add, ["first", "second", "spare"])
        network.resolve({own_name(1): second})
        running = pods.start(1, second)
        # The service's name leads to any pod: now to one, and later to the other.
        network.resolve({own_name(0): first, own_name(1): second, "replay": second})
        pods.start(0, first)

        [health] = {
            probe["grpc"]["port"] for key, probe in pods.container.items() if "Probe" in key
        }
        metrics = pods.template["metadata"]["annotations"]["prometheus.io/port"]
        probed = spare.run(sys.executable, "-c", PROBE, first.ip, health, metrics)
        assert probed.returncode == 0, probed.stderr

        training = Training(network, actors=1, REPLAY_ADDRESS="replay:7531", REPLAY_TOKEN=TOKEN)
        seen = training.until_growing([0, 1])
        assert seen["addresses"] == [f"{own_name(index)}:7531" for index in (0, 1)]

        saved = first.run("replay-server", "checkpoint", "nightly", **pods.variables(0))
        assert "Saved" in saved.stdout, saved.stderr

        running.terminate()
        assert running.wait(PATIENCE) == 0
        second.cut_off()
        network.resolve({own_name(0): first, own_name(1): spare, "replay": first})
        training.until_growing([0])

        more = Pods(tmp_path, replicas=3)
        refused = spare.run(*more.command(1), **more.variables(1))
        assert_names(refused.stderr, "stored with 2 shards", "3 shards")

        pods.start(1, spare)
        training.until_growing([0, 1])
        training.finish()
