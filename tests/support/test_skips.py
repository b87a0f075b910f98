"""In CI a skip is a failure that names the test and the reason."""

import os
import subprocess
import sys

import pytest

from tests.support import PATIENCE, ROOT, assert_names

TESTS = """
import pytest

@pytest.mark.skipif(True, reason="needs a hammer")
def test_marked(): ...

def test_called(): pytest.skip("needs a saw")

def test_passing(): ...
"""
MODULE = "import pytest; pytest.importorskip('absent_library')"


@pytest.mark.slow
def test_a_skip_fails_only_in_ci(tmp_path):
    (tmp_path / "test_tools.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text(MODULE)

    def run(ci, *options):
        command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", *options]
        env = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE
        )
        assert bool(done.returncode) == bool(ci), done.stdout
        return done.stdout

    assert_names(run(""), "1 passed, 3 skipped")
    assert_names(run("true"), "test_module.py", "absent_library", "1 error")
    without_torch = run("true", "-m", "not torch")
    assert_names(without_torch, "test_marked", "hammer", "test_called", "saw", "1 skipped")
