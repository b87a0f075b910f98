"""The kustomization, as kubectl renders it."""

import re
import shutil
import subprocess

import pytest
import yaml

from tests.support import PATIENCE, ROOT
from tests.support.markdown import section

FOLDER = ROOT / "docker/kubernetes"
PAGE = section(ROOT / "docs/running.md", "Kubernetes")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def render(scratch, replicas):
    """Each object by its kind, after the one edit that sets the number of shards."""
    file = shutil.copytree(FOLDER, scratch / f"kustomization{replicas}") / "kustomization.yaml"
    text, edits = re.subn(r"count: \d+", f"count: {replicas}", file.read_text())
    assert edits == 1
    file.write_text(text)
    rendered = subprocess.check_output(["kubectl", "kustomize", file.parent], timeout=PATIENCE)
    return {each["kind"]: each for each in yaml.safe_load_all(rendered)}
