"""Installs the peers, each in an environment of its own, and says how to start them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.tapes import CACHE
from scripts import released

REQUIREMENTS = {
    "reverb": ["dm-reverb[tensorflow]==0.14.0", "numpy<2", "psutil"],
    "cpprb": ["cpprb==11.0.0", "psutil"],
    "torchrl": ["torch==2.13.0", "torchrl==0.15.0", "psutil"],
    "valkey": ["valkey[libvalkey]==6.2.0", "numpy", "psutil"],
}
# Reverb listens on every interface, so it only ever runs where loopback is the only one.
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

# Keeping freed memory spares Reverb the page faults of each new batch: 1.7 times the sequences.
KEEP_FREED_MEMORY = [
    "env",
    f"MALLOC_MMAP_THRESHOLD_={2**30}",
    f"MALLOC_TRIM_THRESHOLD_={2**32}",
    f"MALLOC_TOP_PAD_={2**28}",
]


class CannotRunError(Exception):
    """This machine cannot run the peer."""


def python_for(peer: str, existing: Path | None) -> list[str]:
    """The command that starts an interpreter in which the peer is installed."""
    prefix = LOOPBACK_ONLY if peer == "reverb" else []
    if prefix and not (shutil.which("unshare") and _succeeds([*prefix, "true"])):
        raise CannotRunError("it needs a network namespace, and `unshare -rn` could not make one")
    return [*prefix, str(existing.absolute() if existing else _install(peer))]


def released_python() -> list[str]:
    """The command that starts an interpreter with the released packages and these benchmarks."""
    variables = released.variables()
    variables["PYTHONPATH"] += f"{os.pathsep}{released.ROOT}"
    return ["env", *map("=".join, variables.items()), sys.executable]


def _install(peer: str) -> Path:
    home = CACHE / peer
    python, receipt = home / "bin" / "python", home / "installed.txt"
    wanted = "\n".join(REQUIREMENTS[peer])
    if receipt.exists() and receipt.read_text() == wanted:
        return python
    base = sys.executable
    if peer == "reverb" and sys.version_info[:2] != (3, 11):
        base = "python3.11"
        if not shutil.which(base):
            raise CannotRunError("it needs Python 3.11, and there is no python3.11 on the PATH")
    print(f"Installing {peer} into {home}", file=sys.stderr)
    subprocess.run([base, "-m", "venv", "--clear", home], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[peer]], check=True)
    receipt.write_text(wanted)
    return python


def _succeeds(command: list[str]) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0
