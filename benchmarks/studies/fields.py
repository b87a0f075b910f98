"""Ragged fields beside fixed ones, JPEG beside its decoder alone, and draws of chosen fields."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import simplejpeg

from benchmarks.checks import WrongResultError, check_count, check_equal
from benchmarks.markdown import figure
from benchmarks.studies import Part
from benchmarks.studies.racing import BATCH, FULL, Scale, ratio, serving, spans_table
from benchmarks.tapes import Array
from benchmarks.targets import Target
from replay_server import Table

ROLLOUT = ("tokens", "logprobs")
MEAN_LENGTH, SIGMA = 1_000, 0.5  # of the log-normal lengths
ENTRY_BYTES = 8  # a token and its log-probability
CAMERAS, SIDE, QUALITY = ("front", "wrist"), 128, 90


def run(scale: Scale = FULL) -> Iterator[Part]:
    for study in (_ragged_speed, _ragged_memory, _pictures, _chosen_field):
        yield from study(scale)


def _ragged_speed(scale: Scale) -> Iterator[Part]:
    random, capacity = np.random.default_rng(0), scale.batches * BATCH
    # More than a table holds, so that no value comes again while the shard still has it.
    lengths = _lengths(random, scale.batches + 8)
    mean = round(lengths.mean())
    ragged = [_rollouts(random, each) for each in lengths]
    fixed = [_entries(random, (BATCH, mean)) for _ in lengths]
    written: dict[str, list[Any]] = {"ragged": ragged, "fixed": fixed, "fixed-uncompressed": fixed}
    tables = [
        Table("ragged", capacity=capacity, ragged=ROLLOUT),
        Table("fixed", capacity=capacity),
        Table("fixed-uncompressed", capacity=capacity, compression="none"),
    ]
    with serving(tables, scale) as bench:
        for name, batches in written.items():
            for batch in batches:
                bench.actor.insert_batch(name, batch)
        bench.actor.flush()
        writes = bench.race({name: bench.writing(name, written[name]) for name in written})
        draws = bench.race({name: bench.drawing(name) for name in written})
        for name, batches in written.items():
            _check_rollouts(bench.learner.sample(name, BATCH).data, batches)
    for job, spans in (("written", writes), ("drawn", draws)):
        yield spans_table(f"Items of {figure(mean * ENTRY_BYTES / 1e3)} kB, {job}", spans)
        yield [ratio(f"Ragged items {job}, over the faster of the fixed", spans, least=0.7)]


def _ragged_memory(scale: Scale) -> Iterator[Part]:
    random = np.random.default_rng(1)
    lengths = _lengths(random, scale.memory_batches)
    with serving([Table("ragged", capacity=lengths.size, ragged=ROLLOUT)], scale) as bench:
        bench.meter.wait_until_idle()
        before = bench.meter.resident_bytes()
        for each in lengths:
            bench.actor.insert_batch("ragged", _rollouts(random, each))
        bench.actor.flush()
        bench.learner.sample("ragged", BATCH)
        check_count(lengths.size, bench.learner.info("ragged").size)
        growth, size = bench.meter.resident_bytes() - before, int(lengths.sum()) * ENTRY_BYTES
    what = f"Resident growth for {lengths.size:,} ragged items, over the sum of their sizes"
    measured = f"{figure(growth / size)} ({figure(growth / 1e6)} MB and {figure(size / 1e6)} MB)"
    yield [Target(what, measured, "at most 1.15", growth <= 1.15 * size)]


def _pictures(scale: Scale) -> Iterator[Part]:
    random, count = np.random.default_rng(2), scale.batches // 2 * BATCH
    views = np.lib.stride_tricks.sliding_window_view(_scene(random), (SIDE, SIDE, 3))[:, :, 0]
    # All differ, since a learner decodes a picture that repeats only once.
    places = random.choice(len(views) ** 2, (count, len(CAMERAS)), replace=False)

    def pictures(items: Array) -> Array:
        found: Array = views[np.divmod(places[items], len(views))]
        return found

    def encoded(items: Array) -> list[bytes]:
        each = pictures(items).reshape(-1, SIDE, SIDE, 3)
        return [simplejpeg.encode_jpeg(picture, QUALITY, "RGB", "420") for picture in each]

    blobs = encoded(np.arange(BATCH))
    room = np.empty((len(blobs), SIDE, SIDE, 3), np.uint8)

    def decode(blobs: list[bytes]) -> int:
        for blob, picture in zip(blobs, room, strict=True):
            simplejpeg.decode_jpeg(blob, "RGB", buffer=picture)
        return BATCH

    with serving([Table("jpeg", jpeg=CAMERAS, jpeg_quality=QUALITY)], scale) as bench:
        for items in np.arange(count).reshape(-1, BATCH):
            cameras = dict(zip(CAMERAS, pictures(items).swapaxes(0, 1), strict=True))
            bench.actor.insert_batch("jpeg", {"number": items, **cameras})
        bench.actor.flush()
        # A turn has so few batches that those left over from prefetching would skew it.
        drawn = bench.repeating(lambda: len(bench.learner.sample("jpeg", BATCH).keys))
        alone = bench.repeating(lambda: decode(blobs))
        spans = bench.race({"drawn": drawn, "simplejpeg alone": alone})
        data = bench.learner.sample("jpeg", BATCH).data
    decode(encoded(data["number"]))
    check_equal(data, {name: room[n :: len(CAMERAS)] for n, name in enumerate(CAMERAS)})
    yield spans_table(f"Two JPEGs of {figure(np.mean(list(map(len, blobs))) / 1e3)} kB", spans)
    yield [ratio("JPEG batches, over simplejpeg alone on one thread", spans, least=1.2)]


def _chosen_field(scale: Scale) -> Iterator[Part]:
    random = np.random.default_rng(3)
    states = random.random((scale.batches, BATCH, 17), np.float32)
    states[..., 0] = np.arange(scale.batches * BATCH).reshape(-1, BATCH)
    with serving([Table("large", ragged=ROLLOUT), Table("small")], scale) as bench:
        for state, lengths in zip(states, _lengths(random, scale.batches), strict=True):
            frames = random.integers(256, size=(BATCH, 84, 84), dtype=np.uint8)
            rest = {"frame": frames, **_rollouts(random, lengths)}
            bench.actor.insert_batch("large", {"state": state, **rest})
            bench.actor.insert_batch("small", {"state": state})
        bench.actor.flush()
        chosen, only = bench.drawing("large", fields=["state"]), bench.drawing("small")
        spans = bench.race({"chosen with `fields=`": chosen, "the table's only field": only})
        data = bench.learner.sample("large", BATCH, fields=["state"]).data
    check_equal(data, {"state": states.reshape(-1, 17)[data["state"][:, 0].astype(int)]})
    yield spans_table("A field of 68 bytes, drawn", spans)
    yield [ratio("A small field chosen from 15 kB, over a table of it alone", spans, least=0.8)]


def _lengths(random: np.random.Generator, batches: int) -> Array:
    mu = np.log(MEAN_LENGTH) - SIGMA**2 / 2
    return np.ceil(random.lognormal(mu, SIGMA, (batches, BATCH))).astype(np.int64)


def _entries(random: np.random.Generator, shape: int | tuple[int, int]) -> dict[str, Array]:
    return {
        "tokens": random.integers(150_000, size=shape, dtype=np.int32),
        "logprobs": -random.standard_exponential(shape, np.float32),
    }


def _rollouts(random: np.random.Generator, lengths: Array) -> dict[str, list[Array]]:
    """Lists of rows, as a generator of text has them."""
    entries = _entries(random, int(lengths.sum()))
    return {name: np.split(values, np.cumsum(lengths[:-1])) for name, values in entries.items()}


def _check_rollouts(drawn: Mapping[str, Any], written: list[dict[str, Any]]) -> None:
    def digests(batch: Mapping[str, Any]) -> set[int]:
        rows = zip(batch["tokens"], batch["logprobs"], strict=True)
        return {hash((tokens.tobytes(), logprobs.tobytes())) for tokens, logprobs in rows}

    if strangers := digests(drawn).difference(*map(digests, written)):
        raise WrongResultError(f"{len(strangers)} of the drawn rollouts were never written")


def _scene(random: np.random.Generator) -> Array:
    """Patches of colour at several sizes, with a sensor's noise. The cameras see parts of it."""
    side = 512
    scene = random.normal(128, 4, (side, side, 3))
    for patch, contrast in ((64, 35), (16, 15), (4, 6)):
        colours = random.normal(0, contrast, (side // patch, side // patch, 3))
        scene += colours.repeat(patch, 0).repeat(patch, 1)
    return scene.clip(0, 255).astype(np.uint8)
