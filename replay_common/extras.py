"""Tells the user which extra brings a library that is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Goes around the imports of an outside library."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with an extra: pip install 'replay-server[{name}]'", name=error.name
        ) from error
