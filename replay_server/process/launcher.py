"""Starts shard processes, and starts again those that die."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from replay_common.errors import InvalidInputError, ReplayError
from replay_server.config import ShardConfig
from replay_server.machine import PortTakenError

log = logging.getLogger("replay_server")

# A shard prints READY, or else the name of one of these errors, a space, and what went wrong.
READY = "ready"
CATALOGUE = "catalogue "  # At any time it may print this, with a line for its next start.
ERRORS = {each.__name__: each for each in (InvalidInputError, PortTakenError, ReplayError)}

_STOP_WAIT = 8.0  # seconds; Docker kills after 10
_RESTART_ATTEMPTS = 5


class ShardProcess:
    def __init__(self, config: ShardConfig) -> None:
        self.config = config
        self._reader: threading.Thread | None = None
        # Not multiprocessing, which would import the user's main module again.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "replay_server.process.main", str(os.getpid())],
            stdin=subprocess.PIPE,  # a command line would show the token
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | _environment(),
            start_new_session=True,  # a Ctrl-C goes to the parent, whose clients may want to flush
        )
        assert self.process.stdin is not None
        with self.process.stdin as stdin:
            stdin.write(config.model_dump_json(exclude_unset=True))

    def wait_until_serving(self) -> None:
        lines = self._lines()
        if (line := next(lines, "")).strip() == READY:
            self._reader = threading.Thread(
                target=list, args=[lines], name="replay shard", daemon=True
            )
            self._reader.start()
            return
        report = "".join([line, *lines]).strip()
        status = self.process.wait()
        name, _, reason = report.partition(" ")
        if name in ERRORS:
            raise ERRORS[name](reason)
        ended = f"shard {self.config.index} ended with status {status} before it served"
        raise ReplayError(report or ended)

    def finish_reading(self) -> None:
        """Call this once the process has ended."""
        if self._reader is not None:
            self._reader.join()
        elif self.process.stdout is not None:
            self.process.stdout.close()

    def _lines(self) -> Iterator[str]:
        assert self.process.stdout is not None
        with self.process.stdout as stdout:
            for line in stdout:
                if not line.startswith(CATALOGUE):
                    yield line
                elif line.endswith("\n"):  # or the shard died as it wrote
                    update = {"catalogue": line.removeprefix(CATALOGUE)}
                    self.config = self.config.model_copy(update=update)


def _environment() -> dict[str, str]:
    paths = [os.environ.get("PYTHONPATH", "")]
    root = Path(__file__).parents[2]
    if root.name not in ("site-packages", "dist-packages"):  # a checkout, perhaps not installed
        paths.append(str(root))
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUTF8": "1",
        "GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "ERROR"),
        # gRPC's threads allocate what the loop frees. With an arena each, glibc would keep it all.
        "MALLOC_ARENA_MAX": os.environ.get("MALLOC_ARENA_MAX", "1"),
        **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
    }


class Launcher:
    def __init__(self) -> None:
        self._shards: dict[int, ShardProcess] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self.stopped = threading.Event()
        self.failure: ReplayError | None = None

    def start(self, configs: list[ShardConfig]) -> None:
        try:
            for config in configs:
                self._shards[config.index] = ShardProcess(config)
            for shard in self._shards.values():
                shard.wait_until_serving()
        except BaseException:
            self.stop()
            raise
        for shard in self._shards.values():
            threading.Thread(
                target=self._watch, args=[shard], name="replay watch", daemon=True
            ).start()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
        deadline = time.monotonic() + _STOP_WAIT
        for shard in self._shards.values():
            shard.process.terminate()
        for shard in self._shards.values():
            # Popen's own timed wait looks only every 50 ms.
            while shard.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
            if shard.process.poll() is None:
                log.warning("shard %d did not stop in time, and was killed", shard.config.index)
                shard.process.kill()
                shard.process.wait()
            shard.finish_reading()
        self.stopped.set()

    def _watch(self, shard: ShardProcess) -> None:
        failures = 0
        while True:
            status = shard.process.wait()
            if self._stopping.wait(0.1 + failures):
                return
            shard.finish_reading()
            # Damage that is found later was not what the user chose to accept.
            config = shard.config.model_copy(update={"salvage": False})
            lost = "" if config.data_dir else ", empty, since there is no data_dir"
            log.warning(
                "shard %d ended with status %d; restarting it%s", config.index, status, lost
            )
            try:
                with self._lock:
                    if self._stopping.is_set():
                        return
                    shard = self._shards[config.index] = ShardProcess(config)
                shard.wait_until_serving()
                failures = 0
            except (ReplayError, OSError, ValueError) as error:
                failures += 1
                if failures == _RESTART_ATTEMPTS and not self._stopping.is_set():
                    self.failure = ReplayError(f"shard {config.index} can't restart: {error}")
                    log.error("%s", self.failure)
                    self.stop()
