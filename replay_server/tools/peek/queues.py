"""What `peek` prints of a queue: for each stage, its fields and its first groups."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.filesize import decimal

from replay_client import Admin, InvalidInputError, StageInfo, TableInfo, UnavailableError
from replay_client.reading import read_groups, stage_schemas, unpacked
from replay_common.groups import Groups
from replay_common.limits import MIB
from replay_common.schema import Schema
from replay_server.tools.peek.surveys import excerpt, print_surveys, survey_of
from replay_server.tools.stages import down, home_of
from replay_server.tools.terminal import print_grid, say
from replay_server.tools.wording import counted

_SHOWN = 3  # groups of each stage
_MOST_GROUPS, _MOST_BYTES = 1000, 64 * MIB  # of each stage, for the statistics


class _Stage:
    def __init__(self, schema: Schema) -> None:
        self.surveys = list(map(survey_of, schema.fields))
        self.groups = self.bytes = 0
        self.shown: list[Groups] = []

    def add(self, page: Groups, most_bytes: float) -> None:
        count = min(_SHOWN - len(self.shown), len(page))
        self.shown += [page.select(slice(number, number + 1)) for number in range(count)]
        for groups, columns in unpacked(page):
            for survey, rows in zip(self.surveys, columns, strict=True):
                survey.add(rows)
            self.groups += len(groups)
            self.bytes += max(int(groups.bytes.sum()), groups.rows * groups.schema.row_bytes)
            if self.bytes >= most_bytes:
                return


def describe_queue(client: Admin, info: TableInfo, whole: bool) -> None:
    if not (home := home_of(info)).up:
        raise UnavailableError(down(info.name, home.index))
    groups = sum(stage.ready + stage.leased for stage in info.stages.values())
    held = f"{counted(groups, 'group')} of {counted(info.size, 'row')} in {decimal(info.bytes)}"
    say(f"{info.name}: {info.kind}, {held}")
    schemas = stage_schemas(client, info.name)
    stages = {name: _Stage(schema) for name, schema in schemas.items() if schema}
    most = min(max(_MOST_BYTES * groups // max(info.bytes, 1), _SHOWN), _MOST_GROUPS)
    most_bytes = np.inf if whole else _MOST_BYTES
    for name, page in read_groups(client, info.name, 0 if whole else most):
        if name not in stages:  # its first group came just now
            stages[name] = _Stage(page.schema)
        if stages[name].bytes < most_bytes:
            stages[name].add(page, most_bytes)
    for name, counts in info.stages.items():
        print()
        _print_stage(name, counts, stages.get(name))


def _print_stage(name: str, counts: StageInfo, stage: _Stage | None) -> None:
    if stage is None:
        say(f"Stage {name!r}: no group has reached it yet")
        return
    say(f"Stage {name!r}: {counts.ready:,} ready, {counts.leased:,} leased")
    print_surveys(stage.surveys)
    if 0 < stage.groups < counts.ready + counts.leased:
        say(f"From the first {counted(stage.groups, 'group')}; --all reads every one.")
    if stage.shown:
        labels = ["key", "rows", "version", "priority", "first row"]
        print_grid(labels, [], (row for group in stage.shown for row in _rows(group)))


def _rows(group: Groups) -> Iterator[list[str]]:
    """A line for each field."""
    assert group.keys is not None
    facts = [
        f"{group.keys[0]}",
        f"{group.rows:,}",
        f"{group.versions[0]}",
        f"{group.priorities[0]:g}",
    ]
    [(_, columns)] = unpacked(group)
    for field, rows in zip(group.schema.fields, columns, strict=True):
        try:
            value = _brief(field.decode(rows[:1], (1,))[0])
        except InvalidInputError:  # a JPEG, without the extra. The statistics have said so.
            value = "not decoded"
        yield [*facts, f"{field.path} = {value}"]
        facts = [""] * len(facts)


def _brief(value: Any) -> str:
    if isinstance(value, str | bytes):
        return excerpt(value)
    return np.array2string(
        np.ravel(value) if np.ndim(value) else np.asarray(value),
        sys.maxsize,
        precision=4,
        threshold=8,
    )
