"""What an import needs of a file, whatever its format."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from replay_common.arrays import Array
from replay_common.errors import InvalidInputError, ReplayError


@dataclass(frozen=True)
class Portion:
    """An episode, or a batch of items."""

    name: str
    steps: int
    data: Any
    priorities: Array | None


@dataclass(frozen=True)
class Dataset:
    episodic: bool
    steps: int
    portions: Iterator[Portion]
    left_out: set[str]  # what a table has no place for, as far as `portions` has been read


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Goes around other libraries' parsers, which answer damage with errors of every type."""
    try:
        yield
    except (ReplayError, ImportError) as error:
        raise InvalidInputError(f"{what}: {error}") from None
    except Exception as error:
        cause = ": ".join(filter(None, [type(error).__name__, str(error)[:500]]))
        raise InvalidInputError(f"{what} is damaged or can't be read ({cause})") from None
