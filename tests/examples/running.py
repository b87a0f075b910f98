"""Running an example as a user would."""

import subprocess
import sys

from examples import plot


def run(example, *flags):
    """The logged figures, as a column for each name."""
    command = [sys.executable, example.__file__, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = plot.read_log(done.stdout)
    assert log["steps/s"][-1] > 0
    assert log["samples/s"][-1] > 0
    return log
