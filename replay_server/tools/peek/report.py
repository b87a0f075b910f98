"""What `replay-server peek` prints and saves."""

from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal

from replay_client import Admin, InvalidInputError, ReplayError, TableInfo
from replay_client.reading import Page
from replay_common.schema import Schema
from replay_server.tools.peek.episode import recent_clip
from replay_server.tools.peek.fields import rows_of
from replay_server.tools.peek.frames import as_frames, image_field
from replay_server.tools.peek.pages import every_page, holders, spread_pages
from replay_server.tools.peek.queues import describe_queue
from replay_server.tools.peek.surveys import print_surveys, survey_of
from replay_server.tools.terminal import say
from replay_server.tools.wording import counted


def describe(client: Admin, table: str, whole: bool, gif: Path | None, field: str | None) -> None:
    info = client.info(table)
    if info.stages:
        if gif is not None:
            raise InvalidInputError(f"--gif saves an episode, but table {table!r} is a queue")
        describe_queue(client, info, whole)
        return
    episodes = f" of {counted(info.episodes, 'episode')}" if info.episodes else ""
    held = f"{counted(info.size, 'step')}{episodes} in {decimal(info.bytes)}"
    say(f"{info.name}: {info.kind}, {held}")
    for shard in info.shards:
        if not shard.up:
            say(f"Shard {shard.index} is down, and is left out.")
    schema = _print_fields(every_page(client, info) if whole else spread_pages(client, info), info)
    if gif is not None:
        _save_episode(client, info, schema, field, gif)


def _print_fields(pages: Iterable[Page], info: TableInfo) -> Schema | None:
    schema, surveys, steps = None, [], 0
    for page in pages:
        if schema is None:
            schema, surveys = page.schema, list(map(survey_of, page.schema.fields))
        for survey, rows in zip(surveys, rows_of(page), strict=True):
            survey.add(rows)
        steps += page.steps.count
    if schema is not None:
        print_surveys(surveys)
        if steps < info.size:
            say(f"From {steps:,} steps spread over the table; --all reads every one.")
    return schema


def _save_episode(
    client: Admin, info: TableInfo, schema: Schema | None, path: str | None, file: Path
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
    frames = f"{counted(len(clip.observations), 'frame')} of {schema.fields[number].path}"
    episode = "a finished episode" if clip.finished else "an unfinished episode"
    say(f"Saved {frames}, from step {clip.start:,} of {episode}, to {file}")
