"""What the tests share. The fixtures are in tests/conftest.py."""

from tests.support.checks import assert_identical, assert_names, map_leaves, raises_naming
from tests.support.draws import draw, keys_and_chances
from tests.support.episodes import KINDS, episode, write_episode
from tests.support.frequencies import assert_frequencies, chi_square_p_value
from tests.support.markdown import python_blocks, run_blocks
from tests.support.ports import free_port, free_ports, is_listening
from tests.support.processes import (
    ROOT,
    PeerCluster,
    children_of,
    run_python,
    start_python,
    write_two_steps_and_die,
)
from tests.support.released import run_released, start_released
from tests.support.seed import SEED
from tests.support.waiting import PATIENCE, eventually

__all__ = [
    "KINDS",
    "PATIENCE",
    "ROOT",
    "SEED",
    "PeerCluster",
    "assert_frequencies",
    "assert_identical",
    "assert_names",
    "chi_square_p_value",
    "children_of",
    "draw",
    "episode",
    "eventually",
    "free_port",
    "free_ports",
    "is_listening",
    "keys_and_chances",
    "map_leaves",
    "python_blocks",
    "raises_naming",
    "run_blocks",
    "run_python",
    "run_released",
    "start_python",
    "start_released",
    "write_episode",
    "write_two_steps_and_die",
]
