"""Hosts on a switch, each a network namespace. None is joined to this machine's own network."""

import contextlib
import secrets
import shutil
import subprocess

import pytest

from tests.support import PATIENCE, ROOT
from tests.support.command import environment

# `ip netns exec` gives its command mounts of its own, so nothing else sees this file.
_WITH_HOSTS_FILE = ("sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"')


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True, timeout=PATIENCE)


class Network(contextlib.ExitStack):
    """Skips the test where namespaces can't be made. Leaves no namespace or process behind."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.hosts_file = folder, folder / "hosts"
        self.resolve({})
        self._prefix, self._count = f"replay-test-{secrets.token_hex(6)}", 0
        if not shutil.which("ip"):
            pytest.skip("needs iproute2")
        try:
            self.switch = self._namespace("switch")
            ip("-n", self.switch, "link", "add", "name", "switch0", "up", "type", "bridge")
        except subprocess.CalledProcessError as error:
            self.close()
            pytest.skip(f"can't make network namespaces: {error.stderr.decode().strip()}")

    def add(self, name):
        self._count += 1
        host = Host(self, self._namespace(name), f"192.0.2.{self._count}", f"port{self._count}")
        cable = ("type", "veth", "peer", "name", "eth0", "netns", host.namespace)
        ip("-n", self.switch, "link", "add", "name", host.port, "up", *cable)
        ip("-n", host.namespace, "address", "add", f"{host.ip}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", host.namespace, "link", "set", "dev", device, "up")
        host.plug_in()
        return host

    def resolve(self, hosts):
        """From now on these are the only names, for running processes too."""
        lines = [f"{host.ip} {name}\n" for name, host in hosts.items()]
        self.hosts_file.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def _namespace(self, name):
        namespace = f"{self._prefix}-{name}"
        ip("netns", "add", namespace)
        self.callback(ip, "netns", "delete", namespace)
        return namespace


class Host:
    def __init__(self, network, namespace, address, port):
        self._network, self.namespace, self.ip, self.port = network, namespace, address, port
        self._log = network.folder / f"{namespace}.log"

    @property
    def log(self):
        """What its started processes wrote to standard error."""
        return self._log.read_text()

    def plug_in(self):
        ip("-n", self._network.switch, "link", "set", "dev", self.port, "master", "switch0")

    def cut_off(self):
        """Its packets vanish, and neither side is told."""
        ip("-n", self._network.switch, "link", "set", "dev", self.port, "nomaster")

    def run(self, *command, **variables):
        options = self._options(command, variables)
        return subprocess.run(**options, capture_output=True, timeout=PATIENCE)

    def start(self, *command, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
        with self._log.open("a") as log:
            process = subprocess.Popen(**self._options(command, variables), **pipes, stderr=log)
        self._network.enter_context(process)
        self._network.callback(process.terminate)
        return process

    def serve(self, *command, **variables):
        """Starts a server, and returns once it serves."""
        process = self.start(*command, **variables)
        assert process.stdout.readline().startswith("Serving "), self.log
        return process

    def _options(self, command, variables):
        inside = (
            "ip",
            "netns",
            "exec",
            self.namespace,
            *_WITH_HOSTS_FILE,
            self._network.hosts_file,
        )
        args = [str(part) for part in (*inside, *command)]
        return {"args": args, "env": environment(variables), "cwd": ROOT, "text": True}
