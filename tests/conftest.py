"""Real servers, shared among some of a module's tests, with a fresh table for each test.

    @pytest.mark.layouts(1, 3, "peers")       # the default is 1 and 3 shards
    @pytest.mark.table(kind="prioritized", capacity=30)
    def test_something(server, table, actor, learner): ...

`table` is the table's name. Its options come from the `table` marks, the closest winning, and from
the test's `kind` parameter if it has one. A test that stops or kills shards starts its own.
"""

import contextlib
import gc
import os
import re

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on other tests' cores.
pytest.register_assert_rewrite("tests.support")

from replay_client import Actor, Learner  # noqa: E402
from replay_server import Server, Table  # noqa: E402
from tests.support import SEED, PeerCluster, forking  # noqa: E402

DRAW_SEED = 7  # Fixed, since a test of frequencies fails by chance on a few seeds.
TABLES_AT_ONCE = 6  # Shards gossip about every table, so each idle one slows the test at hand.


def pytest_configure(config):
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
        layouts = [
            pytest.param(layout, marks=pytest.mark.slow if layout in slow else ())
            for layout in (mark.args if mark else (1, 3))
        ]
        metafunc.parametrize("layout", layouts)


def table_options(test):
    options = {"capacity": 30_000}
    for mark in reversed(list(test.iter_markers("table"))):
        options |= mark.kwargs
    if "kind" in test.callspec.params:
        options["kind"] = test.callspec.params["kind"]
    return options


class ModuleServers(contextlib.ExitStack):
    """One server at a time for each layout, with the tables of the next few tests."""

    def __init__(self, tests, directory):
        super().__init__()
        self.table_names = {test: f"table{number}" for number, test in enumerate(tests)}
        self._directory = directory
        self._running = {}  # by layout: a server, and the tests that it is for
        self.callback(lambda: [server.stop() for server, _ in self._running.values()])

    def get(self, layout, test):
        server, served = self._running.get(layout, (None, ()))
        if test not in served:
            if server is not None:
                server.stop()
            tests = [each for each in self.table_names if each.callspec.params["layout"] == layout]
            served = tests[tests.index(test) :][: None if layout == 1 else TABLES_AT_ONCE]
            server = self._start(layout, {self.table_names[t]: table_options(t) for t in served})
            self._running[layout] = server, served
        return server

    def _start(self, layout, tables):
        if layout == "peers":
            return PeerCluster(tables, self._directory, shards=3)
        return Server(
            [Table(name, **options) for name, options in tables.items()],
            shards=layout,
            seed=DRAW_SEED,
        )


@pytest.fixture(autouse=True)
def _interpreters(request):
    forking.fresh = request.node.get_closest_marker("fresh_interpreters") is not None
    yield
    forking.fresh = False


@pytest.fixture(scope="module")
def module_servers(request, tmp_path_factory):
    tests = [
        test
        for test in request.session.items
        if test.path == request.path and "module_servers" in test.fixturenames
    ]
    with ModuleServers(tests, tmp_path_factory.mktemp("peers")) as servers:
        yield servers


@pytest.fixture
def server(module_servers, layout, request):
    return module_servers.get(layout, request.node)


@pytest.fixture
def table(module_servers, server, request):
    return module_servers.table_names[request.node]


@pytest.fixture
def actor(server):
    with Actor(server.address) as actor:
        yield actor


@pytest.fixture
def learner(server):
    with Learner(server.address, seed=DRAW_SEED) as learner:
        yield learner
