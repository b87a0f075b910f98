"""The seed of the property tests: another for each commit, and the same for each run of one."""

import os
import subprocess

from tests.support.processes import ROOT


def _seed_of_commit():
    done = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True)
    return int(done.stdout[:8], 16) if done.returncode == 0 else 0  # An export has no commit.


SEED = int(os.environ.get("TEST_SEED") or _seed_of_commit())
