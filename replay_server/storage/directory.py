import contextlib
from replay_server.storage.disk import Disk


@contextlib.asynccontextmanager
async def open_directory(config, states):
    yield [Disk() for _ in states]
