"""Makes Python child processes start quickly, by forking them from one that has done the imports.

After `install`, `subprocess.Popen` hands `python -c` and our own `python -m` commands to a
*template* process. What comes back is a true child of the caller, with the descriptors, directory,
environment, limits and signal settings that it would have had. Only its imports, its seed for
`hash` and its control group are the template's: a test that is about those, or that measures
memory, is marked `fresh_interpreters`.

The template runs this file as a script, so it imports nothing from the tests.
"""

import ctypes
import gc
import importlib
import io
import os
import pickle
import resource
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAME = "template"  # as `ps` shows it
SHARD = "replay_server.process.main"
IMPORTS = [
    "numpy.ma",
    "numpy.random",
    "replay_server.cli.serve",
    "replay_server.monitoring.metrics",
    "replay_server.rpc.serving",
    "replay_server.server",
]
LIMITS = [resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE]
SIGNALS = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM]
# What the launcher gives a shard, and a template has from its start.
SHARD_SETTINGS = {"GRPC_VERBOSITY": "ERROR", "MALLOC_ARENA_MAX": "1", "PYTHONUTF8": "1"}
COMMAND_ROOM = 200  # bytes of a child's command line that `ps` can show
PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36

template = None  # this process's own, once it has one
fresh = False


def install():
    """Starts a template, which ends with this process. Only Linux lets a process adopt a child."""
    if sys.platform == "linux":
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            Template(ours).process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno()), " " * COMMAND_ROOM],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | SHARD_SETTINGS,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )


def startup_settings(variables):
    """What an interpreter or a library reads only as it starts, less what a template has anyway."""
    prefixes = ("PYTHON", "LANG", "LC_", "LD_PRELOAD", "MALLOC_", "GRPC_", "PROTOCOL_BUFFERS_")
    settings = {name: value for name, value in variables.items() if name.startswith(prefixes)}
    settings.pop("PYTHONIOENCODING", None)  # see `open_streams`
    paths = set(settings.pop("PYTHONPATH", "").split(os.pathsep)) - {"", str(ROOT)}
    return set(settings.items()) - SHARD_SETTINGS.items(), paths


class Template:
    """The end of a template's socket that asks for children."""

    def __init__(self, requests):
        global template
        template, subprocess.Popen = self, Popen
        self._requests = requests
        self._owner = os.getpid()
        self._settings = startup_settings(os.environ)
        self._lock = threading.Lock()

    def can_run(self, command, variables):
        if fresh or os.getpid() != self._owner or startup_settings(variables) != self._settings:
            return False
        match [word for word in command if word not in ("-P", "-u")]:
            case [sys.executable, "-c", code, *_]:
                return "sys.modules" not in code  # or it is about imports
            case [sys.executable, "-m", module, *_]:
                return module.startswith(("replay_server", "tests."))
        return False

    def fork(self, streams, **request):
        request |= {
            "parent": os.getpid(),
            "limits": {limit: resource.getrlimit(limit) for limit in LIMITS},
            "ignored": [each for each in SIGNALS if signal.getsignal(each) == signal.SIG_IGN],
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        }
        ours, theirs = socket.socketpair()
        with self._lock, ours:
            prctl(PR_SET_CHILD_SUBREAPER, 1)
            try:
                with theirs:
                    fds = [*streams, theirs.fileno()]
                    socket.send_fds(self._requests, [pickle.dumps(request)], fds)
                pid = ours.recv(32)
            finally:
                prctl(PR_SET_CHILD_SUBREAPER, 0)
        assert pid, f"the template could not start {request['command']}"
        return int(pid)


class Popen(subprocess.Popen):
    def _execute_child(self, *arguments):
        command, executable, preexec_fn, _, pass_fds, cwd, env, _, _, shell = arguments[:10]
        pipes, (*_, new_session, group) = arguments[10:16], arguments[16:]
        variables = dict(os.environ if env is None else env)
        special = executable or preexec_fn or pass_fds or shell or isinstance(command, str | Path)
        if special or not template.can_run(list(map(str, command)), variables):
            return super()._execute_child(*arguments)
        streams = pipes[0], pipes[3], pipes[5]
        self.pid = template.fork(
            [own if given == -1 else given for own, given in enumerate(streams)],
            command=list(map(str, command)),
            directory=Path(cwd or ".").absolute(),
            variables=variables,
            group=None if new_session else os.getpgrp() if group == -1 else group,
        )
        self._child_created = True
        self._close_pipe_fds(*pipes)


def prctl(option, value):
    assert ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0


def await_child(requests):
    """The template's loop. It returns only in a new child, with what was asked of it."""
    prctl(PR_SET_NAME, NAME.encode())
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 1 << 18, 4)
        if not message:
            os._exit(0)
        if (between := os.fork()) == 0:
            between = os.getpid()
            if os.fork():
                os._exit(0)  # The orphan goes to the caller, who is a subreaper just now.
            while os.getppid() == between:
                time.sleep(0.0005)
            requests.close()
            return types.SimpleNamespace(**pickle.loads(message)), fds
        for fd in fds:
            os.close(fd)
        os.waitpid(between, 0)


def become_child(requests):
    request, (*streams, reply) = await_child(requests)
    if request.group is None:
        os.setsid()
    else:
        os.setpgid(0, request.group)
    if SHARD not in request.command:  # It may start shards, and can adopt only its descendants.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if (own_template := os.fork()) == 0:
            for fd in (*streams, reply, ours.detach()):
                os.close(fd)
            return become_child(theirs)
        os.setpgid(own_template, 0)
        theirs.close()
    for own, given in enumerate(streams):
        os.dup2(given, own)
        os.close(given)
    os.chdir(request.directory)
    os.environ.clear()
    os.environ.update(request.variables)
    for limit, values in request.limits.items():
        resource.setrlimit(limit, values)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for each in request.ignored:
        signal.signal(each, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked)
    show_as(request.command)
    if SHARD not in request.command:
        Template(ours)
    os.write(reply, b"%d" % os.getpid())
    os.close(reply)
    return request.command


def show_as(command):
    prctl(PR_SET_NAME, b"python")
    start, end = map(int, Path("/proc/self/stat").read_text().split()[47:49])
    words = os.fsencode("\0".join(command))[: end - start - 1]
    ctypes.memmove(start, words.ljust(end - start, b"\0"), end - start)


def open_streams(unbuffered):
    """Anew, since Python chooses their buffering by what they lead to."""
    for fd, name in enumerate(["stdin", "stdout", "stderr"]):
        raw = io.FileIO(fd, "w" if fd else "r", closefd=False)
        stream = io.TextIOWrapper(
            io.BufferedReader(raw) if fd == 0 else raw if unbuffered else io.BufferedWriter(raw),
            encoding=os.environ.get("PYTHONIOENCODING"),
            errors="strict"
            if fd < 2 and "PYTHONIOENCODING" in os.environ
            else getattr(sys, name).errors,
            line_buffering=fd == 2 or raw.isatty(),
            write_through=unbuffered,
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def run(command):
    """As the interpreter would."""
    how = next(index for index, word in enumerate(command) if word in ("-c", "-m"))
    flags, (target, *arguments) = command[1:how], command[how + 1 :]
    open_streams("-u" in flags or bool(os.environ.get("PYTHONUNBUFFERED")))
    sys.modules["numpy.random"].seed()
    sys.argv = [command[how], *arguments]
    if "-P" not in flags:
        sys.path.insert(0, "" if command[how] == "-c" else str(Path.cwd()))
    if command[how] == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(target, "<string>", "exec"), vars(sys.modules["__main__"]))


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    for module in IMPORTS:
        importlib.import_module(module)
    gc.freeze()  # or a child's collections would copy every page
    run(become_child(socket.socket(fileno=int(sys.argv[1]))))
