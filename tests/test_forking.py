"""A setting that the template lacks would fail no other test, but add a minute to them all."""

import os
import sys

import pytest

from replay_server.process.launcher import _environment
from tests.support import forking


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a template")
def test_shards_are_forked_from_the_template():
    command = [sys.executable, "-P", "-m", forking.SHARD]
    assert forking.template.can_run(command, os.environ | _environment())
