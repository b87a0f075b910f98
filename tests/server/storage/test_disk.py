"""Disk tables on real shards: what they give back, and how much room they take."""

import json
import pickle
import shutil
import signal
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest

from replay_client import (
    Actor,
    Episodes,
    Hindsight,
    InvalidInputError,
    Learner,
    Offsets,
    Sequences,
    Streams,
    Transitions,
)
from replay_common.limits import MIB
from replay_server import Server, Table
from replay_server.config import changed
from tests.server.storage import format_1, mixture
from tests.server.storage.disk import WIDTH, check_draw, file_bytes, held, noise, segments, write
from tests.support import (
    SEED,
    PeerCluster,
    eventually,
    free_port,
    raises_naming,
    run_python,
)
from tests.support.cgroups import memory_cap
from tests.support.shards import Shards

STORED = Path(__file__).parent / "format-1"
VIEWS = [
    Transitions(n_step=3, frame_stack=2),
    Transitions(hindsight=Hindsight(lambda achieved, desired, extras: achieved[:, 0])),
    Sequences(4, pad=True),
    Streams(2),  # A longer one picks episodes by their numbers, which each restart gives anew.
    Offsets({"obs": [-1, 0, 2], "action": range(3)}),
]


def on_disk(tables):
    return [changed(table, {"storage": "disk"}) for table in tables]


def test_it_needs_a_data_dir_and_is_no_queue():
    with raises_naming(InvalidInputError, "'t'", "storage='disk'", "data_dir"):
        Server([Table("t", storage="disk")])
    with raises_naming(InvalidInputError, "storage", "queue"):
        Table("t", "queue", storage="disk")


@pytest.mark.slow
def test_the_config_file_and_the_metrics_know_it(tmp_path):
    tables, port = {"t": {"storage": "disk", "max_bytes": "2MB"}}, free_port()
    flags = ["--data-dir", tmp_path / "data", "--fsync", "always", "--metrics-port", port]
    with PeerCluster(tables, tmp_path, shards=1, flags=flags) as cluster:
        with Actor(cluster.address) as actor:
            write(actor, 0, 400)
            info = actor.info("t")
        assert info.size * WIDTH < info.bytes <= 2_000_000
        page = eventually(lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics"))
        lines = [line.rsplit(" ", 1) for line in page.read().decode().splitlines()]
        figures = {name.split("{")[0]: value for name, value in lines}
        assert float(figures["replay_memory_limit_bytes"]) == 2_000_000
        assert float(figures["replay_raw_bytes"]) == info.size * (WIDTH + 8)
        assert "to stay within max_bytes" in cluster.log(0)


def observation(number):
    goal = np.full(600, number, np.float32)
    return {
        "frame": np.full((48, 48), number % 251, np.uint8),
        "noise": noise(number),
        "achieved_goal": goal,
        "desired_goal": -goal,
        "task": f"tâche {number // 100 % 3}\0",
        "data": bytes(number % 3 * 700),
        "tokens": np.arange(number % 5 + 1, dtype=np.int32),
        "camera": np.full((16, 16, 3), number % 200, np.uint8),
        "latent": np.full(600, number, np.float32),
    }


@pytest.mark.slow
def test_every_view_and_field_comes_back_as_from_memory(tmp_path):
    settings = {"ragged": ["obs.tokens"], "jpeg": ["obs.camera"], "mutable": ["obs.latent"]}
    tables = [
        Table("auto", "prioritized", 100, **settings),
        Table("none", "episodic", 100, compression="none", **settings),
    ]

    def seen(shards):
        with Learner(shards.addresses, seed=1) as learner:
            batches = [learner.sample(t.name, 16, view=view) for t in tables for view in VIEWS]
            batches.append(learner.sample("none", 4, view=Episodes()))
            batches.append(learner.sample("auto", 16, fields=["obs.noise", "obs.task"]))
            return list(
                map(pickle.dumps, [batch.data for batch in batches] + [learner.last("auto")])
            )

    with Shards(on_disk(tables), 1, tmp_path) as shards:
        with Actor(shards.addresses) as actor:
            for writer in (actor.writer(table.name) for table in tables):
                for first in range(0, 2000, 100):
                    writer.reset(observation(first))
                    for number in range(first + 1, first + 8):
                        writer.step(number, observation(number), 1.0, number % 100 == 7, False)
        shards.restart(0)  # so that the shard's source of chance starts afresh both times
        from_disk = seen(shards)
        assert segments(tmp_path)
        shards.set_tables(tables)
        shards.restart(0)
        assert seen(shards) == from_disk
    assert not segments(tmp_path)


@pytest.mark.slow
def test_the_first_format_moves_to_disk_and_back(tmp_path):
    expected = json.loads((STORED / "expected.json").read_text())["seen"]
    data_dir = shutil.copytree(STORED, tmp_path / "data")
    with Server(on_disk(format_1.TABLES), shards=2, data_dir=data_dir):
        assert segments(data_dir)
    with Server(format_1.TABLES, shards=2, data_dir=data_dir) as server:
        assert format_1.describe(server.address) == expected


@pytest.mark.slow
def test_a_kill_changes_nothing_among_wide_writers_and_byte_limits(tmp_path):
    tables = on_disk(mixture.TABLES)
    names = [table.name for table in tables]
    with (
        Shards(tables, 2, tmp_path) as shards,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses, seed=SEED) as learner,
    ):
        traffic = mixture.Mixture(actor, learner, SEED)
        traffic.play("capped", 256, 40)
        traffic.update("capped", 100)  # which brings on a snapshot
        for _ in range(15):
            traffic.act()
        traffic.flush()
        before = {name: mixture.contents(learner, name) for name in names}
        shards.restart(0, 1)
        with Learner(shards.addresses) as later:
            assert {name: mixture.contents(later, name) for name in names} == before
    assert before["capped"][0]["evicted"]
    assert any(tmp_path.glob("*/table-capped-*/rows-*")), "no snapshot was taken"


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_bytes": 4_000_000}, {"capacity": 1500}], ids=str)
def test_a_lasting_value_and_an_open_episode_keep_no_files(tmp_path, limit):
    """The slow writer has a chunk in nearly every segment. A request may pass the limit."""
    most, longest = (4_600_000, 0) if "max_bytes" in limit else (36_000_000, 1)
    table, laps = Table("t", "episodic", storage="disk", **limit), 60 + 90 * longest

    def obs(number):
        return {"task": "Stack the blocks.", "number": number, "data": noise(number)}

    with Shards([table], 1, tmp_path) as shards, Actor(shards.addresses) as actor:
        slow, quick = actor.writer("t"), actor.writer("t")
        slow.reset(obs(0))
        for lap in range(1, laps + 1):
            slow.step(0, obs(lap), 0.0, lap == laps, False)
            quick.reset(obs(1000 * lap))
            for step in range(1, 41):
                quick.step(0, obs(1000 * lap + step), 0.0, step == 40, False)
            actor.flush()
            assert file_bytes(tmp_path) <= most
        assert actor.info("t").size >= 300
        shards.restart(0)
        with Learner(shards.addresses) as learner:
            data = learner.sample("t", 3000, view=Transitions()).data["obs"]
    assert (data["data"] == noise(data["number"])).all()
    assert set(data["task"]) == {"Stack the blocks."}
    assert data["number"].min() < 5


@pytest.mark.slow
def test_each_byte_is_written_once_and_a_start_reads_none(tmp_path):
    """Every request repeats an observation of each environment."""
    table = Table("t", capacity=2000, storage="disk")
    with Shards([table], 1, tmp_path) as shards, Actor(shards.addresses) as actor:
        process, no, numbers = psutil.Process(shards.pid(0)), np.zeros(100, bool), np.arange(100)
        at_start = process.io_counters()
        writer = actor.writer("t", num_envs=100, autoreset="disabled")
        writer.reset(noise(numbers))
        for step in range(1, 60):
            writer.step(numbers, noise(100 * step + numbers), numbers / 2, no, no)
            actor.flush()
        assert process.io_counters().write_chars - at_start.write_chars < 1.05 * 6000 * WIDTH
        shards.kill(0, how=signal.SIGTERM)
        shards.start(0)
        read = psutil.Process(shards.pid(0)).io_counters().read_chars
        assert read - at_start.read_chars < 0.1 * 2000 * WIDTH


@pytest.mark.slow
def test_its_links_stay_within_the_shards_memory(tmp_path):
    table = Table("t", storage="disk", max_bytes="1TB")
    with Shards([table], 1, tmp_path, memory=132 * MIB) as shards, Actor(shards.addresses) as actor:
        for first in range(0, 30_000, 1000):
            numbers = np.arange(first, first + 1000)
            actor.insert_batch(
                "t", {"small": noise(numbers)[:, :1000], "text": numbers.astype(str).tolist()}
            )
        actor.flush()
        assert 15 * MIB < actor.info("t").bytes < 20 * MIB


@pytest.mark.slow
@pytest.mark.fresh_interpreters
def test_a_table_five_times_the_memory_moves_to_disk_and_turns_over(tmp_path):
    script = """
        import json, os, pathlib, sys
        import numpy as np
        from replay_client import Actor, Learner
        from replay_server import Server, Table
        from tests.server.storage.disk import file_bytes, noise

        def join(members):
            pathlib.Path(members).write_text(str(os.getpid()))

        def write(actor, start, stop):
            for first in range(start, stop, 20):
                numbers = np.arange(first, first + 20)
                actor.insert_batch("t", {"number": numbers, "data": np.tile(noise(numbers), 12)})
            actor.flush()

        data_dir, steps, laps = pathlib.Path(sys.argv[2]), 7200, []
        in_memory = Table("t", capacity=steps, compression="none")
        with Server([in_memory], data_dir=data_dir) as server, Actor(server.address) as actor:
            write(actor, 0, steps)
        on_disk = Table("t", capacity=steps, compression="none", storage="disk")
        join(sys.argv[1])  # so that its shard starts under the cap
        server = Server([on_disk], data_dir=data_dir)
        join(pathlib.Path(sys.argv[1]).parents[1] / "cgroup.procs")
        with server, Actor(server.address) as actor, Learner(server.address) as learner:
            [shard] = pathlib.Path(sys.argv[1]).read_text().split()
            for lap in range(2):
                write(actor, max(lap, 1) * steps, (lap + 1) * steps)
                data = learner.sample("t", 32).data
                assert (data["data"] == np.tile(noise(data["number"]), 12)).all()
                laps.append([actor.info("t").size, file_bytes(data_dir)])
            assert pathlib.Path(sys.argv[1]).read_text().split() == [shard], "it was killed"
        print(json.dumps(laps))
    """
    with memory_cap(128 * MIB) as members:
        sizes, files = zip(*json.loads(run_python(script, members, tmp_path)), strict=True)
    shutil.rmtree(tmp_path)
    assert sizes == (7200, 7200)
    assert 5 * 128 * MIB < min(files) <= max(files) < 1.25 * 7200 * 12 * WIDTH


@pytest.mark.slow
def test_each_shard_keeps_its_share_and_refuses_an_episode_past_it(tmp_path):
    tables = on_disk([Table("t", max_bytes=2_000_000), Table("e", "episodic", max_bytes=2_000_000)])
    with Shards(tables, 2, tmp_path) as shards, Actor(shards.addresses) as actor:
        write(actor, 0, 600)
        with Learner(shards.addresses) as learner:
            assert check_draw(learner).min() > 200
        assert 200 < len(held(actor)) < 250
        (writer := actor.writer("e")).reset(noise(0))
        with raises_naming(InvalidInputError, "too large", "1000000 bytes"):
            for step in range(1, 130):
                writer.step(0, noise(step), 0.0, False, False)
                actor.flush()
        assert step > 100
        eventually(lambda: file_bytes(tmp_path) <= 2_000_000)
