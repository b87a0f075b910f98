"""Installs the released commit from this repository's history, for tests and benchmarks."""

import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "a8dca97"
ROOT = Path(__file__).parents[1]
FOLDER = ROOT / f".venv-{COMMIT}"

# Every Python that has the folder on its path runs this first, and so every shard does.
_SITECUSTOMIZE = """\
from importlib.util import find_spec
from pathlib import Path

for name in ("replay_client", "replay_server"):
    if Path(__file__).parent not in Path(origin := find_spec(name).origin).parents:
        raise SystemExit(f"{name} would come from {origin}, which is not the released code")
"""


def variables() -> dict[str, str]:
    """The environment variables that give Python, and its children, the released packages."""
    if not FOLDER.exists():
        _install()
    # A safe path leaves out the working directory, which may be the checkout.
    return {"PYTHONPATH": str(FOLDER), "PYTHONSAFEPATH": "1"}


def _install() -> None:
    with tempfile.TemporaryDirectory(prefix=f"{FOLDER.name}-", dir=ROOT) as scratch:
        source, target = Path(scratch, "source.tar.gz"), Path(scratch, "target")
        if subprocess.run(["git", "-C", ROOT, "archive", "--output", source, COMMIT]).returncode:
            raise RuntimeError(
                f"git can't read commit {COMMIT} in {ROOT}. Use a clone with the whole history: "
                f"'git fetch --unshallow' completes a shallow one"
            )
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(target), str(source)], check=True)
        (target / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        try:
            target.rename(FOLDER)  # At once, so that no process sees half an installation.
        except OSError:
            if not FOLDER.exists():  # If it does, another process has just installed the same.
                raise
