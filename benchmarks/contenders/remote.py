"""This server as between hosts. Its interpreter is started with REPLAY_TRANSPORT=grpc."""

import os

from benchmarks.contenders.ours import Ours

if os.environ.get("REPLAY_TRANSPORT") != "grpc":
    raise ImportError("this contender needs REPLAY_TRANSPORT=grpc")


class Remote(Ours):
    pass
