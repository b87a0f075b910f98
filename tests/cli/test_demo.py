"""`replay-server demo`."""

import re

from replay_server.demo import TABLES
from tests.cli.command import output


def number(text):
    return float(text.replace(",", ""))


def test_the_demo_learns_and_accounts_for_every_step():
    printed = output("demo", "--seconds", 2, "--actors", 2, REPLAY_TLS_CA="not the demo's")
    rows = {words[0]: words for words in map(str.split, printed.splitlines()) if words}
    written = number(re.search(r"wrote ([\d,]+) steps", printed)[1])

    for table in TABLES:
        *_, inserted, sampled, _evicted, _dropped, _stale = rows[table.name]
        assert number(inserted) == written >= table.min_size
        assert number(sampled) > 0
    *_, mean_value, episode_length = rows["2"]
    assert 0 < number(mean_value) < 100
    assert 10 < number(episode_length) < 40  # Random play lasts about 22 steps.
