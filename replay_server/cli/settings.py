"""The token and the TLS settings, which every command reads alike."""

import os
from pathlib import Path

from replay_client import TLS, InvalidInputError
from replay_common.connection import check_token


def read_token(file: Path | None) -> str | None:
    """The token in `file` or, with no file, in REPLAY_TOKEN."""
    if file is None:
        return os.environ.get("REPLAY_TOKEN") or None
    if not (token := read_text(file, "token file").strip()):
        raise InvalidInputError(f"the token file {file} is empty")
    try:
        return check_token(token)
    except InvalidInputError as error:
        raise InvalidInputError(f"the token file {file}: {error}") from None


def make_tls(
    ca: Path | None, cert: Path | None, key: Path | None, mutual: bool = False
) -> TLS | None:
    return TLS(ca=ca, cert=cert, key=key, mutual=mutual) if ca or cert or key or mutual else None


def read_text(file: Path, role: str) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"cannot read the {role} {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"the {role} {file} is not UTF-8: save it as UTF-8") from None
