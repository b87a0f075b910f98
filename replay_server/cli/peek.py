"""`replay-server peek`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from replay_client import InvalidInputError, Learner, ReplayError, TableInfo
from replay_client.reading import Page
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_server.cli.connecting import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Address, Timeout, connect
from replay_server.cli.options import TlsCa, TlsCert, TlsKey, TokenFile
from replay_server.tools.peek.episode import recent_clip
from replay_server.tools.peek.fields import Summary, values_of
from replay_server.tools.peek.frames import as_frames, image_field
from replay_server.tools.peek.pages import every_page, holders, spread_pages
from replay_server.tools.terminal import print_grid, printable


def peek(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")],
    gif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a recent episode's frames here.")
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="For --gif, such as obs['camera'] (the largest picture)."
        ),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Read every step, however large the table is.")
    ] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Print a table's schema and statistics of its fields. Nothing counts as a draw."""
    if field is not None and gif is None:
        raise InvalidInputError("--field chooses what --gif saves: give --gif FILE too")
    with connect(address, timeout, token_file, tls_ca, tls_cert, tls_key) as client:
        info = client.info(table)
        episodes = f" of {_some(info.episodes, 'episode')}" if info.episodes else ""
        held = f"{_some(info.size, 'step')}{episodes} in {decimal(info.bytes)}"
        typer.echo(printable(f"{info.name}: {info.kind}, {held}"))
        for shard in info.shards:
            if not shard.up:
                typer.echo(printable(f"Shard {shard.index} is down, and is left out."))
        schema = _print_fields((every_page if whole else spread_pages)(client, info), info)
        if gif is not None:
            _save_episode(client, info, schema, field, gif)


def _some(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _print_fields(pages: Iterable[Page], info: TableInfo) -> Schema | None:
    schema, summaries, steps = None, [], 0
    for page in pages:
        if schema is None:
            schema, summaries = page.schema, [Summary() for _ in page.schema.fields]
        for summary, values in zip(summaries, values_of(page), strict=True):
            summary.add(values)
        steps += page.steps.count
    if schema is not None:
        figures = ("min", "max", "mean", "std", "NaN", "inf")
        print_grid(("field", "dtype", "shape"), figures, map(_row, schema.fields, summaries))
    if schema is not None and steps < info.size:
        typer.echo(f"From {steps:,} steps spread over the table; --all reads every one.")
    return schema


def _row(field: Field, summary: Summary) -> list[str]:
    figures = ["-"] * 4
    if summary.count:
        values = (summary.least, summary.most, summary.mean, summary.std)
        figures = [f"{each:d}" if isinstance(each, int) else f"{each:.5g}" for each in values]
    counts = [f"{summary.nans:,}", f"{summary.infinities:,}"]
    return [field.path, field.dtype, str(field.shape), *figures, *counts]


def _save_episode(
    client: Learner, info: TableInfo, schema: Schema | None, path: str | None, file: Path
) -> None:
    if schema is None or not schema.episodic:
        holds = "nothing yet" if schema is None else "plain items"
        raise InvalidInputError(f"--gif saves an episode, but table {info.name!r} holds {holds}")
    number = image_field(schema, path)
    try:
        from replay_server.tools.peek.gif import save_gif
    except ModuleNotFoundError as error:
        raise ReplayError(str(error)) from None
    clip = recent_clip(client, info.name, max(holders(info), key=lambda each: each.size), number)
    save_gif(as_frames(clip.observations), file)
    frames = f"{_some(len(clip.observations), 'frame')} of {schema.fields[number].path}"
    episode = "a finished episode" if clip.finished else "an unfinished episode"
    typer.echo(printable(f"Saved {frames}, from step {clip.start:,} of {episode}, to {file}"))
