"""Text, bytes, ragged arrays and pictures, through every way of writing and every view."""

import numpy as np
import pytest

from replay_client import Episodes, InvalidInputError, Ragged, Sequences, Transitions
from tests.support import KINDS, assert_identical, episode, raises_naming

pytestmark = pytest.mark.layouts(2)

EPISODE_FIELDS = {"ragged": ["obs.tokens", "action"], "jpeg": ["obs.cam"]}


def picture(shade):
    return np.full((16, 24, 3), shade, np.uint8)


def observation(n):
    return {"n": n, "text": f"é{n}\0", "tokens": [n] * (n % 4 + 1), "cam": picture(4 * n + 20)}


def stacked(rows):
    """Many observations as one, with a leading axis."""
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return columns | {"n": np.array(columns["n"]), "cam": np.stack(columns["cam"])}


def action(n):
    return np.full((n % 3, 2), n, np.float32)


def assert_observations(obs, numbers):
    """`numbers` has the view's leading axes, and 0 where there is padding."""
    real = numbers > 0
    assert_identical(obs["n"], numbers)
    assert obs["text"].dtype == object
    assert obs["text"].shape == numbers.shape
    assert obs["text"].ravel().tolist() == [f"é{n}\0" if n else "" for n in numbers.flat]
    lengths = (numbers % 4 + 1) * real
    assert_identical(obs["tokens"].lengths, lengths)
    assert_identical(obs["tokens"].values, np.repeat(numbers, lengths.ravel()))
    assert (obs["cam"].dtype, obs["cam"].shape) == (np.uint8, (*numbers.shape, 16, 24, 3))
    errors = np.abs(obs["cam"] - ((4 * numbers + 20) * real)[..., None, None, None])
    assert errors.max() <= 1
    assert not obs["cam"][~real].any()


def assert_actions(actions, numbers):
    assert_identical(actions.lengths, numbers % 3)
    assert_identical(actions.values, np.concatenate(list(map(action, numbers.flat))))


def write_whole(actor, table):
    for first in (1, 11):
        numbers = range(first, first + 5)
        obs, actions = stacked(list(map(observation, numbers))), list(map(action, numbers))[:-1]
        actor.insert_episode(table, episode(0, 4) | {"obs": obs, "action": actions})


def write_singly(actor, table):
    writer = actor.writer(table)
    for first in (1, 11):
        writer.reset(observation(first))
        for n in range(first, first + 4):
            writer.step(action(n), observation(n + 1), 0, n == first + 3, False)
            actor.flush()


def write_together(actor, table):
    writer, no = actor.writer(table, num_envs=2, autoreset="same_step"), np.zeros(2, bool)
    writer.reset(stacked([observation(1), observation(11)]))
    for n in range(1, 5):
        rows, actions = [observation(n + 1), observation(n + 11)], [action(n), action(n + 10)]
        if n < 4:
            writer.step(Ragged(actions), stacked(rows), no, no, no)
        else:
            fresh = stacked([observation(50)] * 2)
            writer.step(actions, fresh, no, ~no, no, final_obs=np.array(rows, object))


@pytest.mark.table(**EPISODE_FIELDS)
@pytest.mark.parametrize("write", [write_whole, write_singly, write_together])
@pytest.mark.parametrize("kind", KINDS)
def test_every_view_has_every_type_of_field(actor, learner, table, kind, write):
    write(actor, table)
    actor.flush()
    data = learner.sample(table, 150, view=Transitions(frame_stack=2)).data
    now = data["obs"]["n"][:, 1]
    assert set(now) == {1, 2, 3, 4, 11, 12, 13, 14}
    assert_observations(data["obs"], np.stack([now - (now % 10 > 1), now], axis=1))
    assert_observations(data["next_obs"], np.stack([now, now + 1], axis=1))
    assert_actions(data["action"], now)

    batches = learner.batches(table, 9, view=Sequences(3, pad=True), prefetch=8)
    for _ in range(12):  # later rounds bring several batches at once
        data = next(batches).data
        numbers = data["obs"]["n"][:, :1] + np.arange(4)
        assert_observations(data["obs"], numbers * (numbers % 10 <= 5))
        assert_actions(data["action"], numbers[:, :-1] * data["mask"])

    data = learner.sample(table, 6, view=Episodes()).data
    assert_observations(data["obs"], data["obs"]["n"][:, :1] + np.arange(5))
    data = learner.sample(table, 6, view=Episodes(packed=True)).data
    assert_observations(data["next_obs"], data["obs"]["n"] + 1)
    assert_actions(data["action"], data["obs"]["n"])

    last = learner.last(table)
    assert last["next_obs"]["text"] == "é15\0"
    assert last["next_obs"]["tokens"].tolist() == [15] * 4
    assert_identical(last["action"], action(14))


@pytest.mark.table(**EPISODE_FIELDS)
def test_a_missing_final_observation_is_padding(actor, learner, table):
    writer = actor.writer(table, num_envs=1, autoreset="same_step")
    writer.reset(stacked([observation(1)]))
    writer.step([action(1)], stacked([observation(9)]), [0], [True], [False], final_obs=False)
    actor.flush()
    assert_observations(learner.sample(table, 1).data["next_obs"], np.zeros(1, int))


@pytest.mark.parametrize("how", ["insert", "list", "array"])
def test_every_character_and_byte_is_kept(actor, learner, table, how):
    texts = ["", "ends in\0\0", "\0", "语" * 100_000, "🙂\r\n\x1b[2J", ""]
    data = [b"", b"\0\0", b"x\0", bytes(range(256)) * 1200, b"\xff\xfe", bytearray(b"a")]
    if how == "insert":
        for n, (text, blob) in enumerate(zip(texts, data, strict=True)):
            actor.insert(table, (n, text, blob))
    else:
        column = list if how == "list" else lambda values: np.fromiter(values, object)
        actor.insert_batch(table, (np.arange(6), column(texts), column(data)))
    actor.flush()
    numbers, got_texts, got_data = learner.sample(table, 6, replace=False).data
    assert got_texts.tolist() == [texts[n] for n in numbers]
    assert got_data.tolist() == [data[n] for n in numbers]
    assert (set(map(type, got_texts)), set(map(type, got_data))) == ({str}, {bytes})


@pytest.mark.table(ragged=["tokens"], max_bytes=1_000_000)
def test_memory_follows_the_sizes_however_they_vary(actor, learner, table):
    lengths = [30_000] * 6 + [3] * 600 + [30_000] * 41 + [3] * 5
    for n, length in enumerate(lengths):
        actor.insert(table, {"n": n, "tokens": np.arange(n, n + length, dtype=np.int32)})
        if length > 3 or n % 100 == 5:
            actor.flush()
            held = actor.info(table)
            assert held.bytes <= 1_000_000
            assert not held.evicted or held.bytes > 700_000, "more was evicted than had to be"
    actor.flush()
    info = actor.info(table)
    data = learner.sample(table, info.size, replace=False).data
    for n, row in zip(data["n"], data["tokens"], strict=True):
        assert_identical(row, np.arange(n, n + lengths[n], dtype=np.int32))
    assert data["tokens"].values.nbytes < info.bytes < 1.01 * data["tokens"].values.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_repeats_costs_next_to_nothing(actor, table, kind):
    task, writer = "fold the shirt " * 2000, actor.writer(table)
    writer.reset(task)
    for step in range(600):
        writer.step(0, task, 0, step == 599, False)
    actor.flush()
    assert len(task) < actor.info(table).bytes < len(task) + 600 * 100


@pytest.mark.table(ragged=["tokens"])
def test_only_a_first_ragged_value_has_to_show_its_dtype(actor, learner, table):
    with raises_naming(InvalidInputError, "tokens", "no dtype"):
        actor.insert(table, {"tokens": []})
    actor.insert(table, {"tokens": np.zeros((0, 2), np.int16)})
    actor.insert(table, {"tokens": []})
    actor.insert_batch(table, {"tokens": [[], [[1, 2]]]})
    actor.flush()
    tokens = learner.sample(table, 4, replace=False).data["tokens"]
    assert sorted(tokens.lengths) == [0, 0, 0, 1]
    assert_identical(tokens.values, np.int16([[1, 2]]))


def test_a_ragged_first_value_needs_no_setting(actor, learner, table):
    actor.insert_batch(table, Ragged.from_lengths(np.arange(3.0), [2, 1]))
    actor.insert(table, [5, 6, 7])
    actor.flush()
    rows = learner.sample(table, 3, replace=False).data
    assert sorted(row.tolist() for row in rows) == [[0, 1], [2], [5, 6, 7]]


@pytest.mark.table(ragged=["a.b", "rollout"])
def test_a_path_names_keys_with_dots_and_all_the_fields_under_it(actor, learner, table):
    rows = ([1, 2], [3])  # as zip gives them
    actor.insert_batch(table, {"a.b": rows, "a.bc": np.zeros(2), "rollout": {"x": rows, 0: rows}})
    actor.flush()
    data = learner.sample(table, 2, replace=False).data
    assert type(data["a.bc"]) is np.ndarray
    for ragged in (data["a.b"], data["rollout"]["x"], data["rollout"][0]):
        assert sorted(ragged.lengths) == [1, 2]


@pytest.mark.table(jpeg=[""], jpeg_quality=95)
@pytest.mark.parametrize("shape", [(96, 128), (96, 128, 1), (96, 128, 3), (3, 96, 128), (1, 9, 7)])
def test_pictures_come_back_in_their_shape_and_nearly_as_they_were(actor, learner, table, shape):
    ramp = sum(np.indices(shape)[axis] * (40 if n == 3 else 0.5) for axis, n in enumerate(shape))
    pictures = (ramp + np.arange(50).reshape(-1, *[1] * len(shape))).astype(np.uint8)
    actor.insert_batch(table, pictures)
    actor.flush()
    drawn = learner.sample(table, 50, replace=False).data
    assert (drawn.dtype, drawn.shape) == (np.uint8, pictures.shape)
    by_brightness = drawn[np.argsort(drawn.reshape(50, -1).sum(axis=1))]
    assert np.abs(by_brightness.astype(int) - pictures).mean() < 1.5
    assert min(shape[-2:]) == 7 or actor.info(table).bytes < pictures.nbytes / 4


SOUND = {"tokens": [1], "text": "a", "data": b"a", "cam": picture(0), "fixed": np.zeros(2)}


@pytest.mark.layouts(1)
@pytest.mark.table(ragged=["tokens"], jpeg=["cam"], max_bytes=100_000)
@pytest.mark.parametrize(
    ("change", "facts"),
    [
        ({"tokens": 3}, ["tokens", "(any)"]),
        ({"tokens": [0.5]}, ["tokens", "int64", 0.5]),
        ({"tokens": [[1], [2, 3]]}, ["tokens", "one shape"]),
        ({"tokens": Ragged([[1], [2]])}, ["tokens", "one row"]),
        ({"tokens": np.zeros(20_000, int)}, ["max_bytes"]),
        ({"text": None}, ["text", "NoneType"]),
        ({"text": b"a"}, ["text", "bytes"]),
        ({"text": "\udc80"}, ["text", "surrogate"]),
        ({"data": "a"}, ["data", "str"]),
        ({"cam": picture(0)[1:]}, ["cam", "(16, 24, 3)"]),
        ({"fixed": np.zeros(3)}, ["fixed", "ragged"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_value_is_refused_at_its_call(actor, table, change, facts):
    actor.insert(table, SOUND)
    with raises_naming(InvalidInputError, *facts):
        actor.insert(table, SOUND | change)
    actor.flush()
    assert actor.info(table).size == 1


@pytest.mark.layouts(1)
@pytest.mark.table(ragged=["obs.tokens"], jpeg=["obs.cam"])
@pytest.mark.parametrize(
    ("change", "facts"),
    [
        (
            {"obs": {"token": [[1], [2]], "cam": np.zeros((2, 8, 8), "u1")}},
            ["obs.tokens", "obs.token"],
        ),
        ({"obs": {"tokens": [[1], [2]], "cam": np.zeros((2, 8, 8))}}, ["cam", "uint8", "float64"]),
        ({"obs": {"tokens": [[1], [2]], "cam": np.zeros((2, 8, 8, 4), "u1")}}, ["cam", "channels"]),
        ({"obs": {"tokens": [1, 2], "cam": np.zeros((2, 8, 8), "u1")}}, ["tokens", "list of rows"]),
        ({"reward": ["good"]}, ["reward", "numbers"]),
    ],
)
def test_a_first_value_that_fits_no_setting_fixes_no_schema(actor, table, change, facts):
    sound = episode(0, 1) | {"obs": {"tokens": [[1], [2, 3]], "cam": np.zeros((2, 8, 8), "u1")}}
    with raises_naming(InvalidInputError, *facts):
        actor.insert_episode(table, sound | change)
    actor.insert_episode(table, sound)
    actor.flush()
    assert actor.info(table).size == 1


@pytest.mark.table(ragged=[""])
def test_a_batch_that_would_pass_the_limit_is_refused(actor, learner, table):
    actor.insert(table, np.zeros(1 << 20, np.uint8))
    actor.flush()
    with raises_naming(InvalidInputError, "bytes in one batch", 1 << 30):
        learner.sample(table, 1025)
    assert learner.info(table).sampled == 0


def test_a_list_of_another_length_is_told_about_ragged(actor, table):
    actor.insert(table, {"tokens": [1, 2]})
    with raises_naming(InvalidInputError, "tokens", "ragged"):
        actor.insert(table, {"tokens": [1, 2, 3]})


@pytest.mark.layouts(1)
@pytest.mark.table(ragged=["x"], max_bytes=100_000)
@pytest.mark.parametrize(
    ("call", "value", "facts"),
    [
        ("insert_batch", (np.ones((2, 2)), np.ones((2, 2))), ["tuple", "give a list", "x.0"]),
        ("insert", [{"role": "user"}], ["numbers", "json.dumps"]),
        ("insert", np.array(["a", "bb"]), ["one value for each item"]),
        ("insert", np.ones(20_000), ["max_bytes"]),
        ("insert_batch", [np.ones(1), np.ones(20_000)], ["max_bytes"]),
    ],
    ids=["tuple", "chat", "strings", "large", "large in a batch"],
)
def test_a_first_item_that_is_refused_leaves_the_schema_open(actor, table, call, value, facts):
    with raises_naming(InvalidInputError, *facts):
        getattr(actor, call)(table, {"x": value, "y": np.zeros(2)})
    actor.insert(table, {"x": [1]})
    actor.flush()
    assert actor.info(table).size == 1


@pytest.mark.layouts(1)
@pytest.mark.table(max_bytes=100_000)
def test_both_observations_of_a_step_must_fit_in_max_bytes(actor, table):
    writer = actor.writer(table)
    writer.reset(b"a" * 60_000)
    with raises_naming(InvalidInputError, "max_bytes"):
        writer.step(0, b"b" * 60_000, 0, False, False)
    actor.insert(table, 1)


@pytest.mark.layouts(1)
@pytest.mark.table(jpeg=["top"])
def test_a_jpeg_path_does_not_quietly_take_a_neighbour(actor, table):
    with raises_naming(InvalidInputError, "top.mask", "lose detail"):
        actor.insert(table, {"top": picture(0), "top.mask": picture(0)})
