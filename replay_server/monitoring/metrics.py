"""A shard's measurements, for Prometheus. docs/tools.md lists them."""

import asyncio
import itertools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from replay_common.wire import replay_pb2 as pb
from replay_server.config import ShardConfig
from replay_server.monitoring.metrics_port import answering_scrapes
from replay_server.monitoring.stats import Stats

_Labels = tuple[str, ...]

_PREFIX = "replay"
# What each table has one figure for. A name that ends in _total is a counter.
_FIGURES = {
    "size_steps": "Steps held.",
    "capacity_steps": "This shard's share of capacity.",
    "episodes": "Episodes with a step held.",
    "memory_bytes": "Memory that the table takes, and the bytes that a disk table has in files.",
    "memory_limit_bytes": "This shard's share of max_bytes.",
    "raw_bytes": "What the steps held would take as plain arrays.",
    "inserted_steps_total": "Steps stored.",
    "sampled_steps_total": "Steps drawn.",
    "evicted_steps_total": "Steps evicted.",
    "dropped_steps_total": "Steps not kept because their episode had lost its start.",
    "updates_total": "Priority updates, stale or not.",
    "stale_updates_total": "Priority updates for steps that were no longer held.",
    "samples_per_insert": "Steps drawn for each step stored, so far.",
    "target_samples_per_insert": "The replay ratio that the table holds, if any.",
    "lead_steps": "Drawn steps by which inserts are ahead of that ratio, over the cluster.",
    "queue_rows": "Rows held, at all stages.",
    "queue_capacity_rows": "Rows at which inserts wait.",
    "queue_inserted_rows_total": "Rows inserted.",
    "queue_finished_groups_total": "Groups acknowledged and kept at the last stage.",
    "queue_dropped_groups_total": "Groups that keep or min_version dropped.",
    "queue_redelivered_groups_total": "Leases of a group that were not its first at that stage.",
    "queue_ended": "1 after end_input.",
}
# What each stage of a queue has one figure for, and the field of `pb.Stage` that holds it.
_STAGE_FIGURES = {
    "stage_ready_groups": ("ready", "Groups that wait to be taken."),
    "stage_leased_groups": ("leased", "Groups that workers hold."),
    "stage_oldest_seconds": ("oldest", "Time since the oldest group here reached this stage."),
    "stage_oldest_lease_seconds": ("oldest_lease", "Time since the oldest open lease was taken."),
    "stage_waiting_takes": ("takes", "Takes that are waiting now."),
}


def serving_metrics(config: ShardConfig, port: int, stats: Stats) -> AbstractContextManager[None]:
    registry = CollectorRegistry()
    registry.register(_ShardCollector(config, stats))
    ProcessCollector(_PREFIX, registry=registry)
    return answering_scrapes(config.host, port, registry)


class _ShardCollector(Collector):
    def __init__(self, config: ShardConfig, stats: Stats) -> None:
        self._stats, self._loop = stats, asyncio.get_running_loop()
        self._shard = str(config.index)
        self._targets = {table.name: table.samples_per_insert for table in config.tables}

    def collect(self) -> Iterator[Metric]:
        """Runs on a scrape's own thread. Only the shard's loop may touch its tables."""
        stats = asyncio.run_coroutine_threadsafe(self._stats.read(), self._loop).result()
        tables: dict[_Labels, pb.TableStats]
        tables = {(self._shard, t.name): t for t in stats.tables if not t.info.stages}
        # The shards that don't hold a queue have no capacity for it.
        queues: dict[_Labels, pb.TableStats]
        queues = {
            (self._shard, t.name): t for t in stats.tables if t.info.stages and t.info.capacity
        }
        figures = {key: _figures(each, self._targets[each.name]) for key, each in tables.items()}
        figures |= {key: _queue_figures(each) for key, each in queues.items()}
        for name, meaning in _FIGURES.items():
            yield _family(name, meaning, {k: f[name] for k, f in figures.items() if name in f})

        stages = {(*key, s.name): s for key, queue in queues.items() for s in queue.info.stages}
        for name, (field, meaning) in _STAGE_FIGURES.items():
            yield _family(name, meaning, {k: getattr(s, field) for k, s in stages.items()}, "stage")

        sides = {(*key, "actor"): table.actors for key, table in (tables | queues).items()}
        sides |= {(*key, "worker"): queue.learners for key, queue in queues.items()}
        sides |= {(*key, "learner"): table.learners for key, table in tables.items()}
        counts = {key: side.count for key, side in sides.items()}
        yield _family("waiting_calls", "Calls that are waiting now.", counts, "side")
        seconds = {key: side.seconds for key, side in sides.items()}
        yield _family("wait_seconds_total", "Time in which at least one waited.", seconds, "side")

        yield _histograms(
            "request_duration_seconds",
            "Time to serve a request, less any wait for the ratio.",
            {(*key, kind): each for key, t in tables.items() for kind, each in t.latencies.items()},
            "request",
        )
        yield _histograms(
            "sample_age_seconds",
            "Time from a step's arrival to each draw of it.",
            {key: table.ages for key, table in tables.items()},
        )


def _figures(table: pb.TableStats, target: float | None) -> dict[str, float]:
    info = table.info
    figures: dict[str, float] = {
        "size_steps": info.size,
        "capacity_steps": info.capacity,
        "episodes": info.episodes,
        "memory_bytes": info.bytes,
        "memory_limit_bytes": table.max_bytes,
        "raw_bytes": table.raw_bytes,
        "inserted_steps_total": info.inserted,
        "sampled_steps_total": info.sampled,
        "evicted_steps_total": info.evicted,
        "dropped_steps_total": info.dropped,
        "updates_total": table.updates,
        "stale_updates_total": info.stale_updates,
        "samples_per_insert": info.sampled / max(info.inserted, 1),
    }
    if target is not None:
        figures |= {"target_samples_per_insert": target, "lead_steps": info.lead}
    return figures


def _queue_figures(queue: pb.TableStats) -> dict[str, float]:
    info = queue.info
    return {
        "memory_bytes": info.bytes,
        "memory_limit_bytes": queue.max_bytes,
        "queue_rows": info.size,
        "queue_capacity_rows": info.capacity,
        "queue_inserted_rows_total": info.inserted,
        "queue_finished_groups_total": info.finished,
        "queue_dropped_groups_total": info.dropped,
        "queue_redelivered_groups_total": info.redelivered,
        "queue_ended": int(info.ended),
    }


def _family(name: str, meaning: str, values: Mapping[_Labels, float], *labels: str) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"{_PREFIX}_{name}", meaning, labels=["shard", "table", *labels])
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _histograms(
    name: str, meaning: str, histograms: Mapping[_Labels, pb.Histogram], *labels: str
) -> Metric:
    family = HistogramMetricFamily(f"{_PREFIX}_{name}", meaning, labels=["shard", "table", *labels])
    for key, histogram in histograms.items():
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        counts = map(round, itertools.accumulate(histogram.counts))
        family.add_metric(key, list(zip(bounds, counts, strict=True)), histogram.sum)
    return family
