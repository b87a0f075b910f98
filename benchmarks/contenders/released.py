"""This server as it was released. Its interpreter finds those packages before the checkout's."""

from pathlib import Path

import replay_server
from benchmarks.contenders.ours import Ours
from scripts.released import FOLDER

if FOLDER not in Path(replay_server.__file__).parents:
    raise ImportError(f"{replay_server.__file__} is not the released code")


class Released(Ours):
    pass
