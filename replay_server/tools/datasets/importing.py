"""A file into a table, through an ordinary actor."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

from rich.progress import Progress

from replay_client import Actor, InvalidInputError, ReplayError, TableInfo
from replay_client.reading import table_schema, table_spec
from replay_server.tools.datasets import npz
from replay_server.tools.datasets.dataset import Dataset
from replay_server.tools.datasets.queue_import import QueueImport
from replay_server.tools.wording import amount, counted, first

_LAST_FLUSH = 10.0  # seconds; under samples_per_insert it might otherwise never end
_LATE_REFUSAL = "written earlier were not stored"  # how an actor passes on what a shard refused


def import_table(
    actor: Actor, table: str, path: Path, progress: Progress, *, evict: bool = False
) -> list[str]:
    """Returns lines that say what was done. `evict` allows more steps than the table can hold."""
    before = actor.info(table)
    if before.stages:
        return _import_queue(actor, table, path, progress, evict)
    job = _Import(actor, before)
    try:
        with _open(actor, table, path, progress) as dataset:
            if dataset.steps > before.capacity and not evict:
                raise InvalidInputError(
                    f"it has {dataset.steps:,} steps, and the table a capacity of "
                    f"{before.capacity:,}: raise that, or keep only the last with --evict"
                )
            _announce_ratio(actor, table, progress)
            job.send(dataset, progress)
    except (ReplayError, KeyboardInterrupt) as error:
        raise _failure(error, f"{path} into table {table!r}", job.account(error)) from None

    lines = [f"Imported {job.sent} from {path} into table {table!r}."]
    if dataset.left_out:
        lines.append(f"Left out: {', '.join(sorted(dataset.left_out))}.")
    if (evicted := actor.info(table).evicted - before.evicted) > 0:
        lines.append(f"The table evicted {counted(evicted, 'step')} meanwhile, oldest first.")
    return lines


def _import_queue(
    actor: Actor, queue: str, path: Path, progress: Progress, evict: bool
) -> list[str]:
    job = QueueImport(actor, queue, path, progress)
    try:
        _check_path(path)
        job.run(evict)
    except (ReplayError, KeyboardInterrupt) as error:
        raise _failure(error, f"{path} into queue {queue!r}", job.account()) from None
    return [f"Imported {job.sent} from {path} into queue {queue!r}."]


def _failure(error: BaseException, what: str, account: str) -> ReplayError:
    kind = type(error) if isinstance(error, ReplayError) else ReplayError
    cause = "\n".join([str(error) or "interrupted", *getattr(error, "__notes__", ())])
    return kind(f"can't import {what}: {cause}\n{account}")


def _announce_ratio(actor: Actor, table: str, progress: Progress) -> None:
    if ratio := table_spec(actor, table).samples_per_insert:
        progress.console.out(
            f"Table {table!r} has samples_per_insert={ratio:g}, so the import will wait for "
            f"learners to draw. With none running, import into a table without that setting.",
            highlight=False,
        )


def _check_path(path: Path) -> None:
    if not path.is_dir() and not path.is_file():
        raise InvalidInputError("there is no such file or folder")
    if path.is_file() and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
        raise InvalidInputError(
            "an import needs a .npz file, or a dataset's folder: the one that holds data/"
        )


def _read_folder(path: Path, progress: Progress) -> Dataset:
    """Each reader needs an extra, so only the one for this folder is imported."""
    if (path / "meta").is_dir() or any(path.glob("data/chunk-*")):
        from replay_server.tools.datasets import lerobot_reader

        return lerobot_reader.read(path, progress)
    for folder in path / "data", path:
        if (folder / "metadata.json").exists():
            from replay_server.tools.datasets import minari_reader

            return minari_reader.read(folder)
    raise InvalidInputError(
        "it is no Minari dataset, as it has no data/metadata.json, and no LeRobot dataset, as it "
        "has no meta/info.json. In a Hugging Face cache, give the folder under snapshots/"
    )


@contextlib.contextmanager
def _open(actor: Actor, table: str, path: Path, progress: Progress) -> Iterator[Dataset]:
    _check_path(path)
    schema, spec = table_schema(actor, table), table_spec(actor, table)
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            dataset = _read_folder(path, progress)
        else:
            dataset = stack.enter_context(npz.read(path, schema, spec.field_types, progress))
        if dataset.episodic and schema and not schema.episodic:
            raise InvalidInputError(
                "the table holds plain items, which come from a .npz file of items, not of episodes"
            )
        if not dataset.episodic and (spec.traits.whole_episodes or (schema and schema.episodic)):
            raise InvalidInputError(
                "the table holds episodes, which come from a Minari dataset, a LeRobot dataset or "
                "an export of them"
            )
        yield dataset


class _Import:
    """Inserts a dataset, and counts what went in, so that an error can say how far it got."""

    def __init__(self, actor: Actor, before: TableInfo) -> None:
        self._actor, self._table, self._episodic = actor, before.name, False
        self._before = before
        self._steps = self._portions = 0
        self._in_doubt = 0  # the steps of a call that did not return, and may have sent some

    @property
    def sent(self) -> str:
        portions = self._portions + 1 if self._in_doubt else self._portions
        return amount(self._steps + self._in_doubt, portions if self._episodic else None)

    def send(self, dataset: Dataset, progress: Progress) -> None:
        self._episodic = dataset.episodic
        insert = self._actor.insert_episode if self._episodic else self._actor.insert_batch
        task = progress.add_task("Importing", total=dataset.steps)
        for portion in dataset.portions:
            self._in_doubt = portion.steps
            try:
                insert(self._table, portion.data, portion.priorities)
            except InvalidInputError as error:
                self._in_doubt = 0
                if _LATE_REFUSAL in str(error):
                    raise
                raise InvalidInputError(f"{portion.name}: {error}") from None
            self._steps += portion.steps
            self._portions += 1
            self._in_doubt = 0
            if self._steps < dataset.steps:  # 100% is for when the table has it all
                progress.advance(task, portion.steps)
            del portion  # or two episodes would be held while the next is read
        self._actor.flush()
        progress.update(task, completed=dataset.steps)

    def account(self, error: BaseException) -> str:
        """How much was imported before this error."""
        if not self._steps and not self._in_doubt:
            return "Nothing was imported."
        try:
            self._actor.flush(_LAST_FLUSH)
        except ReplayError as trouble:
            return f"{self._stored()}At most the {first(self.sent)} got into the table: {trouble}"
        exact = not self._in_doubt and _LATE_REFUSAL not in str(error)
        return f"{'The' if exact else 'At most the'} {first(self.sent)} got into the table."

    def _stored(self) -> str:
        """The table's own count, since a shard may have stored part of what it hasn't confirmed."""
        with contextlib.suppress(ReplayError):
            now = self._actor.info(self._table)
            count = now.inserted - self._before.inserted
            if count >= 0 and all(shard.up for shard in (*self._before.shards, *now.shards)):
                stored = counted(count, "step" if self._episodic else "item")
                return f"The table has stored {stored} since the import began, from all actors.\n"
        return ""
