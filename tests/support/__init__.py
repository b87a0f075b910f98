"""What the tests share. The fixtures are in tests/conftest.py."""

from tests.support.episodes import KINDS, episode, write_episode
from tests.support.frequencies import assert_frequencies, chi_square_p_value
from tests.support.markdown import python_blocks, run_blocks
from tests.support.ports import free_port, free_ports, is_listening
from tests.support.processes import ROOT, PeerCluster, run_python, start_python
from tests.support.waiting import PATIENCE, eventually

__all__ = [
    "KINDS",
    "PATIENCE",
    "ROOT",
    "PeerCluster",
    "assert_frequencies",
    "chi_square_p_value",
    "episode",
    "eventually",
    "free_port",
    "free_ports",
    "is_listening",
    "python_blocks",
    "run_blocks",
    "run_python",
    "start_python",
    "write_episode",
]
