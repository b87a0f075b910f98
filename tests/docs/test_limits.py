"""Each row under Limits in docs/tables.md gives the figures that the code enforces."""

import re

import pytest

from replay_common import limits
from replay_server import server
from replay_server.core import senders
from replay_server.core.store import ring
from replay_server.monitoring import metrics_port
from replay_server.rpc import connections, message_size, standard
from tests.support import ROOT
from tests.support.markdown import section

LIMITS = {
    name: value
    for module in (limits, server, ring, senders, connections, metrics_port, message_size, standard)
    for name, value in vars(module).items()
    if name.startswith("MAX_")
}
# How each row begins, and the limits in its second cell, in their order.
ROWS = {
    "One item": ["MAX_ITEM_BYTES", "MAX_FIELDS"],
    "Levels of nesting": ["MAX_NESTING", "MAX_AXES"],
    "Characters in": ["MAX_NAME_LENGTH"],
    "One batch": ["MAX_BATCH_STEPS", "MAX_BATCH_BYTES"],
    "A view's length": ["MAX_VIEW_LENGTH"],
    "One view's paths": ["MAX_VIEW_BYTES"],
    "Environments of one writer": ["MAX_ENVIRONMENTS"],
    "Steps that await": ["MAX_AWAITED_STEPS"],
    "Open episodes": ["MAX_OPEN_EPISODES"],
    "Published weights": ["MAX_WEIGHTS_BYTES", "MAX_WEIGHTS_FIELDS"],
    "One group": ["MAX_GROUP_BYTES", "MAX_REQUEST_STEPS", "MAX_REQUEST_BLOBS"],
    "Stages of a queue": ["MAX_STAGES", "MAX_PREFETCHED_LEASES"],
    "Shards": ["MAX_SHARDS"],
    "Steps on one shard": ["MAX_SLOTS"],
    "Connections to one shard |": ["MAX_CONNECTIONS"],
    "Open calls": ["MAX_CALLS", "MAX_WATCHES"],
    "Connections to one shard's metrics": ["MAX_SCRAPES"],
    "Tables": ["MAX_TABLES"],
    "Writers that a shard remembers": ["MAX_SENDERS"],
    "Bytes, as sent": ["MAX_REQUEST_BYTES"],
    "Steps, or keys of updates": ["MAX_REQUEST_STEPS"],
    "Runs": ["MAX_REQUEST_RUNS"],
    "Fields and list elements": ["MAX_ENTRIES"],
}
SCALES = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20, " GiB": 1 << 30}
PAGE = section(ROOT / "docs" / "tables.md", "Limits")
PAGE_ROWS = re.findall(r"^\| (.*\| \d.*) \|$", PAGE, re.MULTILINE)


@pytest.mark.parametrize(("start", "names"), ROWS.items(), ids=ROWS)
def test_a_row_gives_its_own_limits(start, names):
    [cell] = [row.split("|")[1] for row in PAGE_ROWS if row.startswith(start)]
    figures = re.findall(r"(\d+(?:,\d{3})*)( [KMG]iB|)", cell)
    stated = [int(number.replace(",", "")) * SCALES[unit] for number, unit in figures]
    assert stated[: len(names)] == [LIMITS[name] for name in names]


def test_every_limit_has_a_row_and_every_row_a_limit():
    assert LIMITS.keys() == {name for names in ROWS.values() for name in names}
    assert [row for row in PAGE_ROWS if not row.startswith(tuple(ROWS))] == []
