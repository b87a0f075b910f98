"""`replay-server reshard`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from replay_client import ReplayError
from replay_common import limits
from replay_server.cli.signals import stop_on_signals
from replay_server.tools.wording import amount, counted, grouped

if TYPE_CHECKING:
    from replay_server.resharding.copy import Copied, CopiedTable


def reshard(
    data_dir: Annotated[
        Path,
        typer.Argument(
            metavar="DATA_DIR", help="A stopped cluster's data directory, or a checkpoint's folder."
        ),
    ],
    new_dir: Annotated[Path, typer.Argument(metavar="NEW_DIR", help="A new or empty folder.")],
    shards: Annotated[
        int, typer.Option(min=1, max=limits.MAX_SHARDS, metavar="N", help="Of the new cluster.")
    ],
) -> None:
    """Copy a stopped cluster or a checkpoint to another number of shards."""
    from replay_server.resharding import copy
    from replay_server.tools.datasets.progress import with_progress

    stop_on_signals()  # so that SIGTERM, too, clears up
    try:
        with_progress(
            lambda progress: [*_report(copy.reshard(data_dir, new_dir, shards, progress), shards)]
        )
    except KeyboardInterrupt:
        raise ReplayError(
            f"interrupted. {data_dir} is as it was, and {new_dir} is unfinished: run the same "
            f"command again"
        ) from None


def _report(copied: "Copied", shards: int) -> Iterator[str]:
    from replay_server.resharding.copy import CopiedQueue

    yield f"Copied {counted(copied.old_shards, 'shard')} to {shards:,}, under new keys:"
    for each in copied.tables:
        if isinstance(each, CopiedQueue):
            yield f"  queue {each.name!r}: {grouped(each.groups, each.rows)}"
        else:
            yield f"  table {each.name!r}: {amount(sum(each.sizes), each.episodes)}"
            yield from _warn_of_eviction(each)
    if copied.has_weights:
        yield "  the weights"


def _warn_of_eviction(table: "CopiedTable") -> Iterator[str]:
    """Where the capacity is not known, the table may have been full."""
    capacity = table.capacity or sum(table.sizes)
    if excess := table.excess(capacity):
        yield (
            f"    With a capacity of {capacity:,}, at least {counted(excess, 'step')} will be "
            f"evicted at the start, oldest first. To keep all, raise it to {table.least_capacity:,}"
        )
