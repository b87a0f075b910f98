"""A shard's process. The launcher gives it its parent's id, and its settings on standard input."""

# ruff: noqa: E402
import gc

gc.disable()  # until `main`: a tenth of the imports' time would go to collections that find little

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time

from replay_common.errors import ReplayError
from replay_server.config import ShardConfig
from replay_server.core.store.memory import keep_freed_memory
from replay_server.process.launcher import CATALOGUE, ERRORS, READY
from replay_server.rpc.serving import serving


async def _run(config: ShardConfig) -> None:
    async with serving(config, _give_to_launcher):
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        gc.freeze()  # the restored tables too
        with contextlib.suppress(BrokenPipeError):
            print(READY, flush=True)
        await stop.wait()


def _give_to_launcher(catalogue: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(CATALOGUE + catalogue, flush=True)


def _end_with(parent: int) -> None:
    """Polled, because a pipe would be held open by any child that the parent has forked."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    gc.freeze()  # or each full collection would walk every imported module
    gc.enable()
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    config = ShardConfig.model_validate_json(sys.stdin.read())
    logging.basicConfig(format=f"%(asctime)s shard {config.index} %(levelname)s: %(message)s")
    logging.getLogger("replay_server").setLevel(logging.INFO)
    keep_freed_memory()
    try:
        asyncio.run(_run(config))
    except ReplayError as error:
        name = next(name for name, kind in ERRORS.items() if isinstance(error, kind))
        print(name, error, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # All is saved, and taking the interpreter apart would double a stop's time.
