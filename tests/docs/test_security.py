"""The commands and the code of docs/security.md."""

import re
import shutil
import stat
import subprocess

import pytest

from tests.support import PATIENCE, ROOT, python_blocks, run_blocks

PAGE = ROOT / "docs/security.md"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_page_makes_a_token_and_a_certificate_that_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for script in re.findall(r"```sh\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        subprocess.run(["sh", "-ec", script], check=True, timeout=PATIENCE)
    assert stat.S_IMODE((tmp_path / "token.txt").stat().st_mode) == 0o600
    assert run_blocks(python_blocks(PAGE))["tables"] == ["replay"]
