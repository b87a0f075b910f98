"""`replay-server table`. Each of a table's settings is a flag."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from replay_client import Admin, InvalidInputError, TableInfo
from replay_server.cli.admin import ADMIN_TIMEOUT, Yes, confirm, working
from replay_server.cli.commands import TableName
from replay_server.cli.connection import connect, connects
from replay_server.config import ALTERABLE, Table
from replay_server.tools.terminal import say

_LISTS = ("ragged", "jpeg", "mutable", "stages")
_SETTINGS = [name for name in Table.model_fields if name != "name"]


def _flags(names: Iterable[str]) -> dict[str, Any]:
    """Values stay text, for the server to judge as it does a config file's."""

    def flag(name: str) -> Any:
        if name in _LISTS:
            return Annotated[
                list[str] | None, typer.Option(metavar="TEXT", help="Repeat for more.")
            ]
        may_be_none = Table.model_fields[name].default is None
        help = "Or 'none'." if may_be_none else ""
        return Annotated[str | None, typer.Option(metavar="VALUE", help=help)]

    return {name: flag(name) for name in names}


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    """Takes those that were given out of a command's options."""
    given = {name: value for name in _SETTINGS if (value := options.pop(name, None)) is not None}
    return {
        name: None if value == "none" and Table.model_fields[name].default is None else value
        for name, value in given.items()
    }


@connects(ADMIN_TIMEOUT, _flags(_SETTINGS))
def create(
    table: TableName,
    exist_ok: Annotated[
        bool, typer.Option("--exist-ok", help="Leave a table of that name as it is.")
    ] = False,
    **options: Any,
) -> None:
    """Add a table. The flags are the settings of a config file's tables."""
    settings = _settings(options)
    if "kind" not in settings and re.fullmatch(r".+:[a-z]+:[\d_]+", table):
        raise InvalidInputError(
            f"{table!r} looks like serve's --table. Here, give NAME --kind KIND --capacity "
            f"CAPACITY. If it is the name, add --kind"
        )
    with connect(Admin, **options) as admin:
        admin.create(table, exist_ok=exist_ok, **settings)
    say(f"Serving {table!r}")


@connects(ADMIN_TIMEOUT, _flags(ALTERABLE))
def alter(table: TableName, yes: Yes = False, **options: Any) -> None:
    """Change a table's settings. Lower limits evict its oldest steps."""
    if not (settings := _settings(options)):
        raise InvalidInputError("give a setting to change, such as --capacity 2000000")
    with connect(Admin, **options) as admin:
        if _evicts(info := admin.info(table), settings):
            confirm(f"this evicts the oldest of table {table!r}'s {info.size:,} steps", yes)
        with working(f"Altering {table!r}"):
            admin.alter(table, **settings)
    say(f"Altered {table!r}")


def _evicts(info: TableInfo, settings: dict[str, Any]) -> bool:
    if info.stages:  # A queue never does.
        return False
    try:
        capacity = TypeAdapter(int | None).validate_python(settings.get("capacity"))
        max_bytes = TypeAdapter(ByteSize | None).validate_python(settings.get("max_bytes"))
    except ValidationError:  # The server will say why.
        return False
    count = len(info.shards)  # Each shard gets an equal share.
    return any(
        # Deleted steps may still have their slots.
        (capacity and min(shard.size + shard.deleted, shard.capacity) > -(-capacity // count))
        or (max_bytes and shard.bytes > max_bytes // count)
        for shard in info.shards
    )


@connects(ADMIN_TIMEOUT)
def clear(table: TableName, yes: Yes = False, **connection: Any) -> None:
    """Empty a table, and zero its counters. Its writers go on."""
    with connect(Admin, **connection) as admin:
        confirm(f"this erases the {admin.info(table).size:,} steps of table {table!r}", yes)
        with working(f"Clearing {table!r}"):
            admin.clear(table)
    say(f"Cleared {table!r}")


@connects(ADMIN_TIMEOUT)
def drop(table: TableName, yes: Yes = False, **connection: Any) -> None:
    """Remove a table, with all that it holds."""
    with connect(Admin, **connection) as admin:
        confirm(f"this removes table {table!r}, with its {admin.info(table).size:,} steps", yes)
        with working(f"Dropping {table!r}"):
            admin.drop(table)
    say(f"Dropped {table!r}")


TABLE_COMMANDS = create, alter, clear, drop
