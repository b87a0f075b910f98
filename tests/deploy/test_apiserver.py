"""A real Kubernetes control plane, on loopback and with no node, takes the kustomization."""

import contextlib
import json
import os
import re
import secrets
import subprocess

import pytest
import yaml

from tests.deploy.manifests import PAGE, needs
from tests.support import PATIENCE, ROOT, eventually, free_ports
from tests.support.keys import Authority

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    needs("etcd", "kube-apiserver", "kube-controller-manager", "kubectl"),
]


def commands(folder, authority, ports):
    etcd, etcd_peers = (f"http://127.0.0.1:{port}" for port in ports[1:])
    files = authority.issue("127.0.0.1")
    return {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": etcd_peers,
            "initial-advertise-peer-urls": etcd_peers,
            "initial-cluster": f"default={etcd_peers}",
        },
        "kube-apiserver": {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # the others refuse to advertise loopback
            "secure-port": ports[0],
            "tls-cert-file": files["cert"],
            "tls-private-key-file": files["key"],
            "token-auth-file": folder / "users.csv",
            "service-account-issuer": "replay-test",
            "service-account-key-file": files["key"],
            "service-account-signing-key-file": files["key"],
            "service-cluster-ip-range": "192.0.2.0/24",
        },
        "kube-controller-manager": {
            "kubeconfig": folder / "kubeconfig",
            "controllers": "statefulset,serviceaccount,disruption",
            "leader-elect": "false",
            "secure-port": 0,
        },
    }


@pytest.fixture
def shell(tmp_path):
    """Runs a script whose kubectl knows only this control plane, and returns what it printed."""
    authority, ports, token = Authority(tmp_path), free_ports(3), secrets.token_hex()
    (tmp_path / "users.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {
        "server": f"https://127.0.0.1:{ports[0]}",
        "certificate-authority": str(authority.ca),
    }
    context = {"cluster": "test", "user": "test", "namespace": "training"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    env = {"PATH": os.environ["PATH"], "HOME": tmp_path, "KUBECONFIG": tmp_path / "kubeconfig"}

    def run(script, check=True):
        command = ["bash", "-eo", "pipefail", "-c", script]
        done = subprocess.run(
            command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE
        )
        assert not (check and (done.returncode or done.stderr)), done.stderr  # warnings too
        return done.stdout

    with contextlib.ExitStack() as stack:
        for program, flags in commands(tmp_path, authority, ports).items():
            log = stack.enter_context((tmp_path / f"{program}.log").open("w"))
            command = [program, *(f"--{name}={value}" for name, value in flags.items())]
            process = stack.enter_context(subprocess.Popen(command, env=env, stderr=log))
            stack.callback(process.kill)
            if program == "kube-apiserver":
                eventually(lambda: run("kubectl get --raw /readyz", check=False) == "ok", 200)
        yield run


def test_the_page_deploys_every_shard_under_the_restricted_standard(shell):
    def listed(kind, selector="app.kubernetes.io/name=replay-server"):
        items = json.loads(shell(f"kubectl get {kind} -l '{selector}' -o json"))["items"]
        return {item["metadata"]["name"]: item for item in items}

    shell("kubectl create namespace training")
    modes = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    shell(f"kubectl label namespace training {' '.join(modes)}")
    shell(re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1])

    # No pod can become ready here, so all three exist only if none waits for another.
    eventually(lambda: len(listed("pods")) == 3)
    assert list(listed("pvc")) == [f"data-replay-{index}" for index in range(3)]
    service = listed("services", "")["replay"]["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    for name, pod in listed("pods").items():
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        assert (pod["spec"]["hostname"], pod["spec"]["subdomain"]) == (name, "replay")
        assert pod["spec"]["enableServiceLinks"] is False
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        assert volumes["config"]["configMap"]["name"] in listed("configmaps", "")
    eventually(lambda: listed("pdb", "")["replay"]["status"]["expectedPods"] == 3)

    variables = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])["env"]
    wanted = variables[1]["valueFrom"]["secretKeyRef"]
    assert wanted["name"] == volumes["token"]["secret"]["secretName"]
    assert listed("secrets", "")[wanted["name"]]["data"][wanted["key"]]
    [*_, admin] = listed("pods")["replay-0"]["spec"]["containers"][0]["env"]
    wanted = admin["valueFrom"]["secretKeyRef"]
    assert listed("secrets", "")[wanted["name"]]["data"][wanted["key"]]
