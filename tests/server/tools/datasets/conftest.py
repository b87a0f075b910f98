import pytest

from replay_client import Actor
from replay_server import Server, Table
from tests.server.tools.datasets.transfers import Target

SPARE_TABLES = 60


@pytest.fixture(scope="package")
def spare_tables():
    names = [f"spare{number}" for number in range(SPARE_TABLES)]
    with Server([Table(name, "prioritized", 30_000) for name in names], shards=2) as server:
        yield server, iter(names)


@pytest.fixture
def target(spare_tables):
    """An empty prioritized table on a second server, which has two shards."""
    server, names = spare_tables
    with Actor(server.address) as actor:
        yield Target(server.address, actor, next(names))


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"
