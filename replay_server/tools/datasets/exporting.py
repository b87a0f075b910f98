"""A table to a file, which appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.progress import Progress

from replay_client import Admin, InvalidInputError, ReplayError, TableInfo, UnavailableError
from replay_client.reading import read_groups, table_schema, table_spec
from replay_common.kinds import Traits
from replay_server.tools.datasets import npz, npz_groups
from replay_server.tools.datasets.episodes import SpooledEpisodes
from replay_server.tools.datasets.spool import Spool
from replay_server.tools.wording import amount, counted, grouped


def export_table(client: Admin, table: str, path: Path, progress: Progress) -> list[str]:
    """Returns lines that say what was done."""
    try:
        return _export(client, client.info(table), path, progress)
    except UnavailableError as error:
        raise UnavailableError(f"{error}\nNothing was exported.") from None
    except OSError as error:
        raise ReplayError(f"can't write {path}: {error}\nNothing was exported.") from None
    except KeyboardInterrupt:
        raise ReplayError("interrupted\nNothing was exported.") from None


def _export(client: Admin, info: TableInfo, path: Path, progress: Progress) -> list[str]:
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} exists already: remove it, or choose another path")
    if info.stages:
        return _export_queue(client, info, path, progress)
    schema, traits = table_schema(client, info.name), table_spec(client, info.name).traits
    if schema is None:
        raise _nothing_in(info.name, traits)
    to_minari = path.suffix.lower() != ".npz"
    if to_minari:
        if not schema.episodic:
            raise InvalidInputError(
                f"table {info.name!r} holds plain items, so the path must end in .npz; got {path}"
            )
        from replay_server.tools.datasets import minari_writer

        minari_writer.check_fields(schema)
        name = minari_writer.dataset_id(path)

    with _draft_of(path) as draft:
        spool = Spool(schema, traits.prioritized, draft.parent)
        task = progress.add_task("Reading", total=info.size)
        for count in spool.fill(client, info.name, len(info.shards)):
            progress.advance(task, count)
        if not spool.steps:
            raise _nothing_in(info.name, traits)
        progress.update(task, total=spool.steps)
        episodes = SpooledEpisodes(spool) if schema.episodic else None
        if to_minari and episodes is not None:
            minari_writer.write(spool, episodes, draft, name, progress)
        else:
            npz.write(spool, episodes, draft, progress)
    return list(_report(info.name, traits, path, spool, episodes))


def _export_queue(client: Admin, info: TableInfo, path: Path, progress: Progress) -> list[str]:
    if path.suffix.lower() != ".npz":
        raise InvalidInputError(
            f"table {info.name!r} is a queue, and Minari holds only episodes, so the path must "
            f"end in .npz; got {path}"
        )
    with _draft_of(path) as draft:
        spools: dict[str, npz_groups.StageSpool] = {}
        task = progress.add_task("Reading", total=info.size)
        for stage, page in read_groups(client, info.name):
            if stage not in spools:
                folder = draft.with_name(f"stage-{len(spools)}")
                spools[stage] = npz_groups.StageSpool(page.schema, folder)
            spools[stage].append(page)
            progress.advance(task, page.rows)
        if not spools:
            raise InvalidInputError(f"queue {info.name!r} has no groups to export")
        rows = sum(spool.rows for spool in spools.values())
        progress.update(task, total=rows)
        npz_groups.write({stage: spools.get(stage) for stage in info.stages}, draft, progress)
    total = grouped(sum(spool.groups for spool in spools.values()), rows)
    lines = [f"Exported {total} from queue {info.name!r} to {path}."]
    if len(info.stages) > 1:
        lines += [f"Stage {name!r}: {grouped(s.groups, s.rows)}." for name, s in spools.items()]
    if client.info(info.name).ended:  # its shard may have been down at the start
        lines.append("Left out: that the input has ended. Call end_input again after an import.")
    return lines


def _nothing_in(table: str, traits: Traits) -> InvalidInputError:
    what = "finished episodes" if traits.whole_episodes else "steps"
    return InvalidInputError(f"table {table!r} has no {what} to export")


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A place in a scratch folder. What is there when the block succeeds moves to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-export-", dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        yield draft
        for each in [draft, *draft.rglob("*")]:
            _sync(each)
        # A rename alone would replace whatever has taken the name since the export began.
        if draft.is_dir():
            path.mkdir()
        else:
            path.touch(exist_ok=False)
        draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _report(
    table: str, traits: Traits, path: Path, spool: Spool, episodes: SpooledEpisodes | None
) -> Iterator[str]:
    total = amount(spool.steps, None if episodes is None else len(episodes))
    yield f"Exported {total} from table {table!r} to {path}."
    if spool.missed:
        yield f"Left out: {counted(spool.missed, 'step')} that the table evicted during the export."
    if episodes and episodes.without_end:
        yield f"Kept as truncated: {counted(episodes.without_end, 'unfinished episode')}."
    if episodes and episodes.without_start:
        partial = counted(episodes.without_start, "episode")
        yield f"Kept from the oldest step held: {partial} whose start is gone."
    if traits.whole_episodes:
        yield "Left out: any open episodes, which an episodic table holds only once they end."
