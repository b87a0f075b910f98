"""The views, done the slow and plain way over a list of episodes.

Every stored value is a function of one number, its id, and id 0 gives zeros. Step n of an episode
acts on the observation `base + n`. So the twin deals in ids alone, and any mix-up shows. Writing
back gives a part of a step another id.

The released client imports this module too, so it must load without the later views.
"""

from dataclasses import dataclass, field

import numpy as np

from replay_client import Episodes, Transitions
from replay_common.arrays import as_objects
from replay_common.pictures import PictureField

TERMINATED, TRUNCATED = 1, 2
EPISODE_IDS = 10_000  # between one base and the next
WIDTHS = SMALL, LARGE = 3, 2048  # bytes in a frame: kept in the ring, or in chunks
EACH_ONCE = [("uniform", SMALL), ("prioritized", SMALL), ("episodic", LARGE)]  # kind and width
_NOISE = np.random.default_rng(0).integers(0, 256, (101, LARGE), np.uint8)
VARIED = 0  # in place of a width: text, bytes, a ragged array and a picture, all as their blobs
EACH_FORM = [("episodic", VARIED), ("prioritized", SMALL)]
CAMERA = PictureField("obs['frame']['camera']", "uint8", (8, 8))
_PICTURES = [CAMERA.to_blob(np.full((8, 8), 50 * n, np.uint8)) for n in range(5)]


class WithGoal(int):
    """A width whose observations have a desired goal too, which hindsight needs."""


def settings(width):
    """What a table needs to hold frames of this width."""
    return {"jpeg": ("obs.frame.camera",), "jpeg_quality": 90} if width == VARIED else {}


def mutable_parts(width):
    """Choices of the parts to write back. Only those of a fixed size can be."""
    if width == VARIED:
        return [("action", "reward")]
    return [("obs", "reward"), ("action", "extras")]


def _blobs(make, ids):
    made = [make(n) if n else b"" for n in np.ravel(ids).tolist()]
    return as_objects(made).reshape(np.shape(ids))


def _varied_frame(ids):
    """Values that last for several steps, that come back in other episodes, and that are empty."""
    return {
        "task": _blobs(lambda n: f"tâche {n // EPISODE_IDS % 3}\0".encode(), ids),
        "tokens": _blobs(lambda n: np.full(n % 4 * 40, n, np.int32).tobytes(), ids),
        "camera": _blobs(lambda n: _PICTURES[n // 2 % 5], ids),
    }


def frame(ids, width):
    """Flat in most episodes, and noise that will not compress in every third."""
    ids = np.asarray(ids, np.int64)
    if width == VARIED:
        return _varied_frame(ids)
    noisy = (ids // EPISODE_IDS % 3 == 2)[..., None]
    return np.where(noisy, _NOISE[ids % 101, :width], (ids % 251).astype(np.uint8)[..., None])


def observation(ids, width):
    seen = frame(ids, width)
    goal = {"goal": achieved(seen, width)} if isinstance(width, WithGoal) else {}
    return {"id": np.asarray(ids, np.int64), "frame": seen, **goal}


def achieved(seen, width):
    """The part of a frame that hindsight takes for a goal."""
    return seen["tokens"] if width == VARIED else seen


def goals(strategy, width, depth=1):
    from replay_common.views.goals import Goals

    return Goals(0.5, depth, strategy, "frame.tokens" if width == VARIED else "frame", "goal")


def action(ids):
    return np.asarray(ids, np.int32)


def reward(ids):
    """Small whole numbers, so that sums under a gamma such as 0.75 are exact."""
    ids = np.asarray(ids)
    pair = np.stack([ids % 5, -(ids % 3)], axis=-1)
    return {"red": (ids % 7).astype(np.float32), "blue": pair.astype(np.float32)}


def extras(ids, width):
    if width == VARIED:
        return _blobs(lambda n: bytes(n % 7), ids)
    return frame(np.asarray(ids) * 2, width)


@dataclass(eq=False)
class Episode:
    base: int
    first: int = 0  # the number of the oldest step held
    length: int = 0  # steps so far, held or not
    ending: int = 0
    lost_last_obs: bool = False
    written: dict = field(default_factory=dict)  # ids, by part and step number

    def step_id(self, number, part=None):
        own = self.base + number if 0 <= number < self.length else 0
        return self.written.get((part, number), own)

    def obs_id(self, number):
        own = self.base + number if 0 <= number <= self.length - self.lost_last_obs else 0
        return self.written.get(("obs", number), own)

    def stack(self, number, depth):
        inside = 0 <= number <= self.length
        ids = [self.obs_id(max(number - back, 0)) * inside for back in reversed(range(depth))]
        return ids if depth > 1 else ids[0]

    def ending_at(self, number):
        return self.ending if number == self.length - 1 else 0


def can_draw(view, episode, number):
    if isinstance(view, Episodes):
        return number == 0 and episode.first == 0 and episode.ending != 0
    if view.name == "goals":
        return episode.ending != 0 and can_draw(_plain(view), episode, number)
    if view.name == "offsets":
        return all(
            episode.first <= max(number + offset, 0)
            and (episode.ending or number + offset - path.startswith("obs") < episode.length)
            for path, offsets in view.paths
            for offset in np.ravel(offsets)
        )
    if view.name == "streams":
        has_reward = number == 0 or number > episode.first
        return has_reward and (episode.ending != 0 or number + view.length <= episode.length)
    if isinstance(view, Transitions):
        window = range(number, number + view.n_step)
    else:
        window = range(number - view.past, number + view.length)
        if number % view.period or not (view.pad or all(map(episode.step_id, window))):
            return False
    needed = range(window.start - view.frame_stack + 1, window.stop)
    evicted = any(0 <= each < episode.first for each in needed)
    to_come = not episode.ending and any(each >= episode.length for each in needed)
    return not evicted and not to_come


def expected_data(view, draws, width):
    """What `batch.data` must be for these (episode, step number) pairs."""
    if isinstance(view, Transitions):
        return _transitions(view, draws, width)
    if view.name == "goals":  # without the goals, which are picked by lot
        return _transitions(_plain(view), draws, width)
    if view.name == "offsets":
        return _offsets(view, draws, width)
    if not isinstance(view, Episodes):
        windows = [(each, range(n - view.past, n + view.length)) for each, n in draws]
        return _windows(windows, width, view.frame_stack, view.extras)
    lengths = np.array([each.length for each, _ in draws])
    if not view.packed:
        windows = [(each, range(lengths.max())) for each, _ in draws]
        return _windows(windows, width, 1, "all") | {"length": lengths}
    steps = [(each, n) for each, _ in draws for n in range(each.length)]
    data = _transitions(Transitions(), steps, width)
    del data["discount"]
    return data | {"length": lengths}


def goal_ids(view, episode, number):
    """The observations that this step may get its goal from."""
    first = {"future": number, "final": episode.length - 1, "episode": episode.first}
    return [episode.obs_id(n + 1) for n in range(first[view.strategy], episode.length)]


def streams(windows, width):
    """For windows of (episode, number of an observation), without their keys."""

    def each_row(value):
        return np.array([[value(*row) for row in window] for window in windows])

    return {
        "obs": observation(each_row(Episode.obs_id), width),
        "action": action(each_row(lambda each, n: each.step_id(n, "action"))),
        "reward": reward(each_row(lambda each, n: each.step_id(n - 1, "reward"))),
        "extras": extras(each_row(lambda each, n: each.step_id(n, "extras")), width),
        "is_first": each_row(lambda each, n: n == 0),
        "is_last": each_row(lambda each, n: n == each.length),
        "is_terminal": _flags(each_row(lambda each, n: each.ending_at(n - 1)))["terminated"],
    }


def part_of(name, ids, width):
    make = {"obs": observation, "extras": extras}.get(name)
    return make(ids, width) if make else {"action": action, "reward": reward}[name](ids)


def _plain(view):
    return Transitions(1, view.gamma, view.frame_stack)


def _offsets(view, draws, width):
    """Paths have at most two keys, and a path comes before those that lie below it."""
    data = {"mask": {}}
    for path, offsets in view.paths:
        name, _, key = path.partition(".")
        wanted = np.array([np.add(n, offsets) for _, n in draws])
        lasts = [each.length - (name != "obs") for each, _ in draws]
        nearest = np.array([np.clip(n, 0, last) for n, last in zip(wanted, lasts, strict=True)])
        data["mask"][path] = nearest == wanted
        rows = [(draws[at[0]][0], int(n)) for at, n in np.ndenumerate(nearest)]
        if name in ("terminated", "truncated"):
            endings = [each.ending_at(n) for each, n in rows]
            data[name] = _flags(np.reshape(endings, nearest.shape))[name]
            continue
        ids = [each.obs_id(n) if name == "obs" else each.step_id(n, name) for each, n in rows]
        value = part_of(name, np.reshape(ids, nearest.shape), width)
        data[name] = data.get(name, {}) | {key: value[key]} if key else value
    return data


def _transitions(view, draws, width):
    taken = [min(view.n_step, each.length - n) for each, n in draws]
    stops = [(each, n + m) for (each, n), m in zip(draws, taken, strict=True)]
    flags = _flags([each.ending_at(stop - 1) for each, stop in stops])
    paid = [
        reward([each.step_id(n + k, "reward") for each, n in draws]) for k in range(view.n_step)
    ]
    discount = np.where(flags["terminated"], 0, view.gamma ** np.array(taken))
    return {
        "obs": observation([each.stack(n, view.frame_stack) for each, n in draws], width),
        "action": action([each.step_id(n, "action") for each, n in draws]),
        "reward": {
            agent: sum(view.gamma**k * step[agent] for k, step in enumerate(paid))
            for agent in paid[0]
        },
        "next_obs": observation([each.stack(n, view.frame_stack) for each, n in stops], width),
        "discount": discount.astype(np.float32),
        "extras": extras([each.step_id(n, "extras") for each, n in draws], width),
        **flags,
    }


def _windows(windows, width, depth, which_extras):
    def ids(part):
        return [[each.step_id(n, part) for n in window] for each, window in windows]

    seen = [[each.stack(n, depth) for n in [*window, window.stop]] for each, window in windows]
    first_real = [next(filter(None, row)) for row in ids("extras")]
    return {
        "obs": observation(seen, width),
        "action": action(ids("action")),
        "reward": reward(ids("reward")),
        "mask": np.array(ids(None)) != 0,
        "extras": extras(first_real if which_extras == "first" else ids("extras"), width),
        **_flags([[each.ending_at(n) for n in window] for each, window in windows]),
    }


def _flags(endings):
    endings = np.array(endings)
    return {"terminated": endings & TERMINATED != 0, "truncated": endings & TRUNCATED != 0}
