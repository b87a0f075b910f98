"""Child processes: scripts, and shards that can be killed and restarted one by one."""

import contextlib
import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.support import forking
from tests.support.ports import free_ports, is_listening
from tests.support.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]


def python_command(code, args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, **options):
    """Run `code` in a new interpreter, require a clean exit, and return what it printed."""
    done = subprocess.run(
        python_command(code, args), capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def start_python(code, *args, **options):
    """Start `code` in a new interpreter, with text pipes to its input and from its output."""
    return subprocess.Popen(
        python_command(code, args),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def children_of(pid=None):
    """The children that a process, or this one, has started itself."""
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() != forking.NAME:
                found.append(child)
    return found


def write_two_steps_and_die(address, table):
    """An actor process sees observations 0, 1 and 2, with rewards of 1, and is killed."""
    script = """
        import sys
        from replay_client import Actor
        actor = Actor(sys.argv[1])
        writer = actor.writer(sys.argv[2])
        writer.reset(0)
        writer.step(0, 1, 1, False, False)
        writer.step(0, 2, 1, False, False)
        actor.flush()
        print("flushed", flush=True)
        input()
    """
    with start_python(script, address, table) as process:
        assert process.stdout.readline() == "flushed\n"
        process.kill()


class PeerCluster:
    """One `serve --peers` process for each shard, as on separate hosts.

    `tables` maps names to `Table` options. The config file and the logs go in `directory`. `flags`
    are added to every command line, with "{index}" replaced by the shard's.
    """

    def __init__(self, tables, directory, *, shards=3, flags=()):
        self.addresses = [f"127.0.0.1:{port}" for port in free_ports(shards)]
        self.address = self.addresses[0]
        self.processes = {}
        self._directory = Path(directory)
        self._flags = flags
        self._config = self._directory / "cluster.toml"
        self._config.write_text(tables_as_toml(tables), encoding="utf-8")
        try:
            self.start(*range(shards))
        except BaseException:
            self.stop()
            raise

    def start(self, *indexes):
        """Start shards that are not running, and return once they all listen."""
        for index in indexes:
            command = [sys.executable, "-m", "replay_server", "serve", "--config", self._config]
            command += ["--peers", ",".join(self.addresses), "--shard-index", str(index)]
            command += [str(flag).replace("{index}", str(index)) for flag in self._flags]
            with self._log_path(index).open("ab") as log:
                self.processes[index] = subprocess.Popen(command, stdout=log, stderr=log)
        eventually(lambda: all(self._is_up(index) for index in indexes))

    def kill(self, index, how=signal.SIGKILL):
        """Signal a shard, wait for it to end, and return its exit status."""
        process = self.processes[index]
        if process.poll() is not None:
            return process.returncode
        children = children_of(process.pid)
        process.send_signal(how)
        status = process.wait(PATIENCE)
        for child in children:  # or it would outlive a killed `serve` for a moment, and answer
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        eventually(lambda: not (children and is_listening(self.addresses[index])))
        return status

    def restart(self, index, how=signal.SIGKILL):
        self.kill(index, how)
        self.start(index)

    def log(self, index):
        return self._log_path(index).read_text(encoding="utf-8")

    def stop(self):
        for index in self.processes:
            self.kill(index)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def _log_path(self, index):
        return self._directory / f"shard{index}.log"

    def _is_up(self, index):
        assert self.processes[index].poll() is None, f"shard {index} ended:\n{self.log(index)}"
        return is_listening(self.addresses[index])


def tables_as_toml(tables):
    lines = []
    for name, options in tables.items():
        lines.append(f"[tables.{json.dumps(name)}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in options.items()]
    return "\n".join(lines) + "\n"
