"""Real servers, one for each layout, with a fresh table for each test.

    @pytest.mark.layouts(1, 3, "peers")       # the default is 1 and 3 shards
    @pytest.mark.table(kind="prioritized", capacity=30)
    def test_something(server, table, actor, learner): ...

`table` is the table's name. Its options come from the `table` marks, the closest winning, and from
the test's `kind` parameter if it has one. A test that stops or kills shards starts its own.

Clients take the local transport. REPLAY_TRANSPORT=grpc and --in-process give the other two.
"""

import contextlib
import gc
import os
import re

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on other tests' cores.
pytest.register_assert_rewrite("tests.support")

from replay_client import Actor, Admin, Learner  # noqa: E402
from replay_server import Server  # noqa: E402
from tests.support import SEED, PeerCluster, forking  # noqa: E402

DRAW_SEED = 7  # Fixed, since a test of frequencies fails by chance on a few seeds.


def pytest_addoption(parser):
    parser.addoption("--in-process", action="store_true", help="run layout 1 in this process")
    parser.addoption("--one-layout", action="store_true", help="run a test's last quick layout")


def pytest_collection_modifyitems(config, items):
    if config.option.in_process:
        items[:] = [
            test
            for test in items
            if "servers" in test.fixturenames
            and test.callspec.params["layout"] == 1
            and not test.get_closest_marker("sockets")
        ]


def pytest_configure(config):
    config.addinivalue_line("markers", "sockets: its server must be one that --in-process is not")
    config.addinivalue_line("markers", "table(**options): the options of the test's own table")
    config.addinivalue_line("markers", "layouts(*layouts, slow=[]): shard counts, or 'peers'")
    config.addinivalue_line("markers", "fresh_interpreters: see tests/support/forking.py")
    if not config.getoption("numprocesses", None):  # or this process only hands tests out
        forking.install()
    if os.environ.get("CI"):
        config.pluginmanager.import_plugin("tests.support.skips")


def pytest_ignore_collect(collection_path, config):
    """Importing PyTorch takes each worker seconds, only to learn that the tests are not wanted."""
    if config.option.markexpr.startswith("not torch and") and collection_path.suffix == ".py":
        source = collection_path.read_text(encoding="utf-8")
        return bool(re.search(r"^pytestmark = .*mark\.torch", source, re.MULTILINE)) or None


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every test and library


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(f"To play the same examples again, set TEST_SEED={SEED}")


def pytest_generate_tests(metafunc):
    if "layout" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("layouts")
        # Peers repeat what 3 shards test, and take longer to start.
        slow = ["peers", *(mark.kwargs.get("slow", []) if mark else [])]
        wanted = mark.args if mark else (1, 3)
        if metafunc.config.option.one_layout:
            wanted = [layout for layout in wanted if layout not in slow][-1:] or wanted[:1]
        layouts = [
            pytest.param(layout, marks=pytest.mark.slow if layout in slow else ())
            for layout in wanted
        ]
        metafunc.parametrize("layout", layouts)


def table_options(test):
    options = {"capacity": 30_000}
    for mark in reversed(list(test.iter_markers("table"))):
        options |= mark.kwargs
    if "kind" in test.callspec.params:
        options["kind"] = test.callspec.params["kind"]
    return options


class Servers(contextlib.ExitStack):
    """Each starts when a test first asks for its layout. Tests make their own tables."""

    def __init__(self, directory, in_process):
        super().__init__()
        self._directory, self._in_process, self._running = directory, in_process, {}

    def get(self, layout):
        """The server, and an admin of it."""
        if layout not in self._running:
            if layout == "peers":
                server = PeerCluster({"unused": {}}, self._directory, shards=3)
            else:
                server = Server([], shards=layout, seed=DRAW_SEED, in_process=self._in_process)
            self.enter_context(server)
            self._running[layout] = server, self.enter_context(Admin(server.address))
        return self._running[layout]


@pytest.fixture(autouse=True)
def _interpreters(request):
    forking.fresh = request.node.get_closest_marker("fresh_interpreters") is not None
    yield
    forking.fresh = False


@pytest.fixture(scope="session")
def servers(tmp_path_factory, pytestconfig):
    with Servers(tmp_path_factory.mktemp("peers"), pytestconfig.option.in_process) as servers:
        yield servers


@pytest.fixture
def server(servers, layout):
    """The tables that the test makes are dropped once its clients have closed."""
    server, admin = servers.get(layout)
    before = set(admin.tables())
    yield server
    for name in set(admin.tables()) - before:
        admin.drop(name)


@pytest.fixture
def admin(servers, layout, server):
    return servers.get(layout)[1]


@pytest.fixture
def table(admin, request):
    admin.create("table0", **table_options(request.node))
    return "table0"


@pytest.fixture
def actor(server):
    with Actor(server.address) as actor:
        yield actor


@pytest.fixture
def learner(server):
    with Learner(server.address, seed=DRAW_SEED) as learner:
        yield learner
