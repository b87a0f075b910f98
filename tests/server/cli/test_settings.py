"""Reading config files, token files and table flags."""

import codecs
import inspect
import re
from pathlib import Path

import pytest

from replay_client import InvalidInputError
from replay_server import Server, Table
from replay_server.cli.serve import serve
from replay_server.cli.serve_settings import SETTINGS, parse_tables, server_arguments

RUNNING_PAGE = Path(__file__).parents[3] / "docs" / "running.md"


@pytest.fixture(autouse=True)
def no_token_variable(monkeypatch):
    monkeypatch.delenv("REPLAY_TOKEN", raising=False)


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        config = tmp_path / "replay.toml"
        config.write_bytes(content.encode() if isinstance(content, str) else content)
        return server_arguments(config, overrides)

    return load


def test_with_no_settings_there_is_one_table_of_each_kind_on_loopback():
    arguments = server_arguments(None, {})
    kinds = ["uniform", "prioritized", "episodic"]
    assert arguments["tables"] == [Table(kind, kind) for kind in kinds]
    call = inspect.signature(Server).bind(**arguments)
    call.apply_defaults()
    assert [call.arguments[name] for name in ("host", "port", "shards")] == ["127.0.0.1", 7531, 1]


def test_every_argument_of_the_server_can_be_set():
    settable = {*SETTINGS, *server_arguments(None, {}), "in_process"}  # which no command could use
    assert settable >= inspect.signature(Server).parameters.keys()


def test_every_key_of_the_file_has_a_flag_and_a_line_in_the_manual():
    flags = set(inspect.signature(serve).parameters)
    assert flags - {"config", "table"} == set(SETTINGS)
    page = RUNNING_PAGE.read_text("utf-8")
    assert [flag for flag in flags if f"| `--{flag.replace('_', '-')}" not in page] == []


def test_the_config_file_in_the_manual_loads(load, tmp_path):
    (tmp_path / "token.txt").write_text("secret")
    arguments = load(re.search(r"```toml\n(.*?)```", RUNNING_PAGE.read_text("utf-8"), re.S)[1])
    assert [table.name for table in arguments["tables"]] == ["replay", "demonstrations", "work"]
    assert (arguments["shards"], arguments["token"]) == (4, "secret")


def test_a_table_flag_changes_only_the_kind_and_capacity_of_its_namesake(load):
    text = "[tables.a]\ncapacity = 10\nalpha = 0.5\n[tables.b]\n"
    tables = load(text, tables=parse_tables(["a:prioritized:2_000", "c:d:episodic:30"]))["tables"]
    assert tables == [
        Table("a", "prioritized", 2000, alpha=0.5),
        Table("b"),
        Table("c:d", "episodic", 30),
    ]


def test_ragged_and_jpeg_fields_are_named_in_the_file(load):
    text = '[tables.a]\nragged = ["tokens"]\njpeg = ["obs.front", "obs.wrist"]\njpeg_quality = 75'
    [table] = load(text, tables=parse_tables(["a:uniform:9"]))["tables"]
    assert (table.ragged, table.jpeg) == (("tokens",), ("obs.front", "obs.wrist"))
    assert table.jpeg_quality == 75


@pytest.mark.parametrize("line", ['ragged = "tokens"', "jpeg = [1]", "jpeg_quality = 101"])
def test_a_bad_setting_of_fields_is_refused_by_name(load, line):
    with pytest.raises(InvalidInputError, match=f"table 'a': {line.split()[0]}"):
        load(f"[tables.a]\n{line}")


def test_false_and_zero_beat_the_file(load):
    arguments = load("insecure = true\nport = 9000\nseed = 5", insecure=False, port=0, seed=0)
    assert (arguments["insecure"], arguments["port"], arguments["seed"]) == (False, 0, 0)


def test_a_peer_takes_its_port_from_the_list_unless_one_is_given(load):
    text = 'peers = ["127.0.0.1:9000"]\nshard_index = 0'
    assert load(text)["port"] == 0
    assert load(text, port=9001)["port"] == 9001


def test_paths_start_at_the_file_that_gives_them(load, tmp_path):
    assert load('data_dir = "data"')["data_dir"] == tmp_path / "data"
    assert load('data_dir = "~/data"')["data_dir"] == Path.home() / "data"
    assert load('data_dir = "data"', data_dir=Path("here"))["data_dir"] == Path("here")


def test_the_token_flag_beats_the_variable_which_beats_the_file(load, tmp_path, monkeypatch):
    for name in ("config", "flag"):
        (tmp_path / name).write_text(f"from-{name}")
    text = 'token_file = "config"'
    assert load(text)["token"] == "from-config"
    monkeypatch.setenv("REPLAY_TOKEN", "from-variable")
    assert load(text)["token"] == "from-variable"
    assert load(text, token_file=tmp_path / "flag")["token"] == "from-flag"


def test_files_saved_on_windows_read_the_same(load, tmp_path):
    (tmp_path / "token").write_bytes(codecs.BOM_UTF8 + b"secret \r\n")
    text = 'token_file = "token"\r\n[tables."répétition"]\r\ncapacity = 5\r\n'
    arguments = load(codecs.BOM_UTF8 + text.encode())
    assert arguments["token"] == "secret"
    assert arguments["tables"] == [Table("répétition", capacity=5)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("shard = 2", ["replay.toml", "'shard'", "'shards'"]),
        ('data-dir = "x"', ["data-dir", "data_dir"]),
        ("[table.a]", ["'table'", "'tables'"]),
        ('token = "secret"', ["REPLAY_TOKEN", "token_file"]),
        ('token_file = "a\\u0000"', ["token_file", "path"]),
        ("shards = true", ["shards", "integer"]),
        ("peers = 2", ["peers", "got 2"]),
        ("tls_ca = 2", ["tls_ca", "path"]),
        ('fsync = "sometimes"', ["fsync", "always"]),
        ("[tables.pong]\ncapcity = 3", ["pong", "capcity", "capacity"]),
        ("[tables.pong]\ncapacity = -3", ["pong", "capacity"]),
        ('[tables.pong]\nkind = "priority"', ["pong", "kind", "prioritized"]),
        ('[tables.pong]\nname = "other"', ["pong", "name"]),
        ('[[tables]]\nname = "pong"', ["tables"]),
        ("shards = 1\nport 80", ["replay.toml", "line 2"]),
        ("shards = 1".encode("utf-16"), ["replay.toml", "UTF-8"]),
        ('data_dir = ""', ["data_dir", "left out"]),
        ('[tables.pong]\nmax_bytes = "8Gi"', ["max_bytes", "8GB", "'8Gi'"]),
        ("[tables.pong]\nshards = 2", ["'shards'", "above"]),
        ('token_file = "absent"', ["token file", "absent"]),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, content, words):
    with pytest.raises(InvalidInputError) as raised:
        load(content)
    assert [word for word in words if word not in str(raised.value)] == [], raised.value
    assert "secret" not in str(raised.value)


def test_a_token_file_of_two_lines_is_named(load, tmp_path):
    (tmp_path / "two").write_text("one\nsecret\n")
    with pytest.raises(InvalidInputError, match="two: a token is one line"):
        load('token_file = "two"')


def test_the_home_of_an_unknown_user_is_refused():
    with pytest.raises(InvalidInputError, match="~nobody-at-all/x"):
        Server([Table("t")], data_dir="~nobody-at-all/x")


def test_an_empty_token_file_does_not_open_the_server(load, tmp_path):
    (tmp_path / "token").write_text("\n")
    with pytest.raises(InvalidInputError, match="is empty"):
        load('token_file = "token"')


@pytest.mark.parametrize("spec", ["replay", "replay:uniform", "replay:uniform:1M", "a:5:uniform"])
def test_a_malformed_table_flag_is_shown_the_form(spec):
    with pytest.raises(InvalidInputError, match=f"NAME:KIND:CAPACITY.*'{spec}'"):
        parse_tables([spec])


def test_a_table_flag_cannot_be_repeated():
    with pytest.raises(InvalidInputError, match="'a' is given twice"):
        parse_tables(["a:uniform:5", "a:episodic:6"])


def test_a_queue_takes_all_its_settings_from_the_file(load):
    text = """
        [tables.work]
        kind = "queue"
        stages = ["generate", "train"]
        max_started = 64
        lease = 2.5
        order = "priority"
    """
    settings = {"max_started": 64, "lease": 2.5, "order": "priority"}
    assert load(text, tables=parse_tables(["work:queue:10"]))["tables"] == [
        Table("work", "queue", 10, stages=["generate", "train"], **settings)
    ]
    with pytest.raises(InvalidInputError, match="stages needs kind='queue'"):
        load(text.replace('kind = "queue"', ""))
    with pytest.raises(InvalidInputError, match="stages"):
        load(text.replace('["generate", "train"]', '"generate"'))
