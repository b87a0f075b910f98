"""The seed of the property tests. It changes with the server's source, and with nothing else."""

import os
import zlib

from tests.support.processes import ROOT

_SOURCE = b"".join(path.read_bytes() for path in sorted(ROOT.glob("replay_server/**/*.py")))
SEED = int(os.environ.get("TEST_SEED") or zlib.crc32(_SOURCE))
