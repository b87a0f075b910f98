"""What is in `fixtures/`, and the programs that wrote it with older releases.

With an older Minari first on the path, run this file with `minari` to write its datasets.
With commit a8dca97's packages first, run it with `exports`.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from rich.progress import Progress

from replay_client import Actor
from replay_server import Server, Table

FIXTURES = Path(__file__).with_name("fixtures")
SPACE = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    grid=spaces.Box(0, 255, (7, 7), np.uint8),  # too small for a JPEG, except in Minari 0.5.3
    more=spaces.Tuple([spaces.Discrete(9), spaces.MultiDiscrete([[9, 9]]), spaces.MultiBinary(2)]),
)
OBS = {  # Flat greys, which a JPEG keeps exactly.
    "camera": np.uint8([0, 128, 255]).repeat(32 * 32 * 3).reshape(3, 32, 32, 3),
    "grid": np.uint8([255, 0, 128]).repeat(49).reshape(3, 7, 7),
    "more": (np.arange(3), np.arange(6).reshape(3, 1, 2), np.int8([[0, 1], [1, 1], [1, 0]])),
}
ACTIONS = np.float32([[0.5, -1], [1, 0.25]])
ITEMS = {"a/b": np.arange(3), 7: (np.float32([[1, 2], [3, 4], [5, 6]]),)}


def write_dataset(folder, data_format, **options):
    """One episode of two steps, by whichever Minari is installed."""
    storage = MinariStorage.new(
        folder, SPACE, spaces.Box(-1, 1, (2,)), data_format=data_format, **options
    )
    episode = EpisodeBuffer(
        observations=OBS | {name: list(OBS[name]) for name in ("camera", "grid")},
        actions=ACTIONS,
        rewards=[1.0, 2.0],
        terminations=[False, True],
        truncations=[False, False],
        infos={"lives": np.arange(3), "deep": {"word": ["a", "b", "c"], "xy": np.ones((3, 2))}},
    )
    storage.update_episodes([episode])


def fill(actor, table, export):
    """Writes what the export of this name was made from."""
    if export.endswith(".npz"):
        actor.insert_batch(table, ITEMS, [1, 2, 3])
    else:
        _insert_episodes(actor, table)
    actor.flush()


def _insert_episodes(actor, table):
    for steps in 1, 3:
        numbers = np.arange(steps, dtype=np.float32)
        episode = {
            "obs": {"x": np.arange(steps + 1)},
            "action": numbers + 10,
            "reward": {"a": numbers + 20, "b": numbers + 30},
            "extras": {"value": numbers + 40},
            "terminated": numbers == 2,
            "truncated": numbers == steps - 1,
        }
        actor.insert_episode(table, episode, numbers + 1)


def _write_datasets(folder):
    for data_format in "hdf5", "arrow":
        write_dataset(folder / data_format, data_format)
    return f"minari-{minari.__version__}"


def _write_exports(folder):
    from replay_server.datasets.exporting import export_table  # where a8dca97 has it

    exports = {"episodes": "episodes-v0", "items": "items.npz"}
    tables = [Table(name, "prioritized", 9) for name in exports]
    with Server(tables) as server, Actor(server.address) as actor:
        for table, export in exports.items():
            fill(actor, table, export)
            export_table(actor, table, folder / export, Progress(disable=True))
    return "exports-a8dca97"


def unpacked(name, folder):
    with zipfile.ZipFile(FIXTURES / f"{name}.zip") as archive:
        archive.extractall(folder)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        name = {"minari": _write_datasets, "exports": _write_exports}[sys.argv[1]](Path(scratch))
        with zipfile.ZipFile(FIXTURES / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(Path(scratch).rglob("*")):
                archive.write(file, file.relative_to(scratch))
