"""A replay buffer with `add` and `sample`, as CleanRL's scripts use one."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from replay_client import Admin, InvalidInputError, ReplayError, Sequences, Transitions
from replay_client.reading import write_runs
from replay_common import limits
from replay_common.addresses import parse_addresses
from replay_common.arrays import Array
from replay_common.fields import Field
from replay_common.nests import unflatten
from replay_common.schema import Schema
from replay_common.steps import TERMINATED, TRUNCATED
from replay_server.integrations import _saving, _spaces
from replay_server.integrations._recorder import Added, Recorder, timeouts
from replay_server.integrations._storage import BufferStorage

__all__ = ["ReplayBuffer", "ReplayBufferSamples"]

_FORMAT = 2  # of a pickled buffer. The first had no number, and was a tuple.
# A pickle holds the other attributes by name, so their names must stay.
_UNSAVED = {"_obs", "_action", "_endings", "_copies", "_lock", "_storage", "_recorder"}
_REWARD = Field("reward", "float32", ())
_DONE, _TRUNCATED, _TIMEOUT = (Field(n, "bool", ()) for n in ("done", "truncated", "infos"))


class ReplayBufferSamples(NamedTuple):
    observations: Any
    actions: Any
    """[batch, the numbers in one action]"""
    next_observations: Any
    dones: Any
    """float32 [batch, 1]: 1 where the episode terminated, and not where it was only truncated."""
    rewards: Any
    """float32 [batch, 1]"""
    discounts: Any = None
    """With `n_steps` above 1, float32 [batch, 1]: `gamma` to the power of the steps taken."""


class ReplayBuffer:
    """Takes the arguments of Stable-Baselines3's buffer, and gives the same samples.

    It starts a server in this process at the first `add`, unless `address` names one that has a
    uniform `table`. Samples are torch tensors on `device`, or NumPy arrays if that is None.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,  # observations are stored once either way
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        autoreset: Literal["same_step", "next_step"] | None = None,
        address: str | Sequence[str] | None = None,
        table: str = "uniform",
    ) -> None:
        self.n_envs = limits.whole_number("n_envs", n_envs, 1, limits.MAX_ENVIRONMENTS)
        self.buffer_size = max(limits.whole_number("buffer_size", buffer_size, 1) // self.n_envs, 1)
        """Steps of each environment."""
        most = min(self.buffer_size, limits.MAX_VIEW_LENGTH)
        self.n_steps = limits.whole_number("n_steps", n_steps, 1, most)
        if gamma is None and self.n_steps > 1:
            raise InvalidInputError(f"n_steps={n_steps} needs gamma too: give the agent's own")
        self.gamma = None if gamma is None else limits.real_number("gamma", gamma, 0, 1)
        if autoreset not in (None, "same_step", "next_step"):
            raise InvalidInputError(
                f"autoreset must be 'same_step' or 'next_step'; got {autoreset!r}"
            )
        self.observation_space, self.action_space = observation_space, action_space
        self.handle_timeout_termination = handle_timeout_termination
        self.device = _resolved(device)
        self._autoreset = autoreset
        self._address = None if address is None else parse_addresses(address)
        self._table, self._adds, self._closed = table, 0, False
        self._start_empty()

    def _start_empty(self) -> None:
        self._obs = _spaces.observation_nest(self.observation_space)
        self._action = _spaces.action_field(self.action_space)
        # The endings that `add` was told of, as a ring. The table has other truncations too.
        self._endings = np.zeros((self.buffer_size, self.n_envs), np.uint8)
        self._copies: dict[str, Any] = {}  # of the table's arrays, until the next add
        self._lock = threading.RLock()
        self._storage: BufferStorage | None = None
        self._recorder: Recorder | None = None

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Any = None,
        truncated: Any = None,
    ) -> None:
        """One transition of each environment. It is checked and copied before this returns."""
        n_envs, has_truncations = self.n_envs, truncated is not None
        terminated = _spaces.column(_DONE, done, n_envs)
        if has_truncations:
            truncated = _spaces.column(_TRUNCATED, truncated, n_envs)
        elif self._autoreset == "next_step":
            raise InvalidInputError(
                "with autoreset='next_step', add needs the truncations, after infos"
            )
        else:
            truncated = np.zeros(n_envs, bool)
        if self.handle_timeout_termination:
            timed_out = _spaces.column(_TIMEOUT, timeouts(infos, n_envs), n_envs)
            terminated, truncated = terminated & ~timed_out, truncated | timed_out
        added = Added(
            _spaces.columns(self._obs, obs, n_envs),
            _spaces.columns(self._obs, next_obs, n_envs),
            _spaces.column(self._action, action, n_envs),
            _spaces.column(_REWARD, reward, n_envs),
            terminated,
            truncated,
            self._extras(infos),
        )
        with self._lock:
            if self._recorder is None:
                writer = self._connected().actor.writer(
                    self._table,
                    num_envs=n_envs,
                    autoreset="next_step" if self._autoreset == "next_step" else "disabled",
                )
                self._recorder = Recorder(writer, self._obs, n_envs, self._autoreset)
            self._record(self._recorder, added, infos, has_truncations)
            endings = terminated * TERMINATED | truncated * TRUNCATED
            self._endings[self._adds % self.buffer_size] = endings
            self._adds += 1
            self._copies.clear()

    def _record(self, recorder: Recorder, added: Added, infos: Any, has_truncations: bool) -> None:
        stock = self._connected().stock
        try:
            stored = recorder.write(added, infos, has_truncations)
            if stock is not None:
                columns = [
                    *added.obs,
                    *added.next_obs,
                    added.action,
                    added.reward,
                    added.terminated,
                ]
                stock.add(columns if stored is None else [each[stored] for each in columns])
        except BaseException:  # after which the table may have a step that the stock lacks
            if stock is not None:
                stock.discard()
            raise

    def sample(self, batch_size: int) -> ReplayBufferSamples:
        """Uniformly, with replacement, from a table that has all of this buffer's adds."""
        return self._on_device(self._draw(batch_size, lambda rewards: rewards))

    def size(self) -> int:
        """The transitions held, divided by `n_envs`, as Stable-Baselines3 counts them."""
        if self._is_empty():
            return 0
        return self._flushed().learner.info(self._table).size // self.n_envs

    def reset(self) -> None:
        """Empties the buffer. With an `address` it clears the table there, for all its users.

        If that server has a token, this needs its admin token, in REPLAY_ADMIN_TOKEN.
        """
        if self._address is not None:
            with self._lock, Admin(self._address) as admin:
                self._flushed()  # or the last adds would arrive after the clear
                admin.clear(self._table)
        with self._lock:
            storage, self._storage, self._recorder, self._adds = self._storage, None, None, 0
            self._endings, self._copies = np.zeros(self._endings.shape, np.uint8), {}
        if storage is not None:
            storage.close()

    def close(self) -> None:
        """Flushes, and stops the buffer's own server. Dropping the buffer or exiting does too."""
        with self._lock:
            storage, self._storage, self._recorder, self._closed = self._storage, None, None, True
            self._copies.clear()
        if storage is not None:
            storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has this buffer's transitions, or else shares the table at its address.

        None of our classes is in the state, so that it outlives any renaming of them.
        """
        with self._lock:
            own = self._address is None and not self._is_empty()
            if self._storage is not None:
                self._flushed()
            blocks = _saving.save(self._connected().blocks(), self._schema) if own else ()
            return {
                "format": _FORMAT,
                "attributes": {k: v for k, v in vars(self).items() if k not in _UNSAVED},
                "endings": self._endings[: self._adds].copy(),
                "blocks": list(blocks),
            }

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):
            return self._load_first_format(*state)
        if state["format"] > _FORMAT:
            raise InvalidInputError(
                f"this buffer was saved in format {state['format']}, and this version of "
                f"replay-server reads up to format {_FORMAT}: upgrade it"
            )
        vars(self).update(state["attributes"])
        self._start_empty()
        self._endings[: self._adds] = state["endings"]
        if state["blocks"]:
            inserts = _saving.load(state["blocks"], self._schema)
            write_runs(self._connected().actor, self._table, self._schema, inserts)

    def _load_first_format(self, attributes: dict[str, Any], episodes: list[Any]) -> None:
        """That format held whole episodes, and not the order in which their steps were added."""
        vars(self).update(attributes)
        self._start_empty()
        age = sum(len(episode["reward"]) for episode in episodes)
        for episode in episodes:
            self._connected().actor.insert_episode(self._table, episode)
            age -= len(episode["reward"])
            ending = TERMINATED if episode["terminated"][-1] else TRUNCATED
            self._endings.flat[self._places(age + 1)] = ending

    @property
    def _schema(self) -> Schema:
        return Schema({"obs": self._obs, "action": self._action, "reward": _REWARD})

    def _extras(self, infos: Any) -> dict[str, Array] | None:
        """What a subclass stores beside the transitions of one `add`."""
        return None

    def _places(self, ages: Array | int) -> Any:
        """Where transitions lie in a flattened [buffer_size, n_envs]. The newest has age 1."""
        return (self._adds * self.n_envs - ages) % self._endings.size

    def _is_empty(self) -> bool:
        return self._address is None and not self._adds and not self._closed

    def _connected(self) -> BufferStorage:
        """Not before it is needed, so that a model loaded only to act starts no server."""
        with self._lock:
            if self._closed:
                raise ReplayError("the buffer was closed")
            if self._storage is None:
                capacity = self._endings.size
                self._storage = BufferStorage(self._address, self._table, capacity, self._schema)
            return self._storage

    def _flushed(self) -> BufferStorage:
        storage = self._connected()
        storage.actor.flush()
        return storage

    def _draw(self, batch_size: int, scaled: Callable[[Array], Array]) -> ReplayBufferSamples:
        """NumPy arrays. Each step's reward is `scaled` before any are added up."""
        if self._is_empty():
            raise InvalidInputError("the buffer is empty: add a transition before sampling")
        if self.n_steps == 1 and (stock := self._connected().stock):
            count = limits.whole_number("batch_size", batch_size, 1)
            with self._lock:
                *obs, action, reward, terminated = stock.take(
                    count, lambda: self._flushed().learner
                )
            leaves = iter(each if each.ndim > 1 else each[:, None] for each in obs)
            first, last = unflatten(self._obs, leaves), unflatten(self._obs, leaves)
            dones = terminated[:, None].astype(np.float32)
            return ReplayBufferSamples(
                first, action.reshape(count, -1), last, dones, scaled(reward[:, None])
            )
        # On the buffer's own server, a window longer than its adds would wait for ever.
        length = self.n_steps if self._address else min(self.n_steps, self._adds)
        # Transitions(n_step) would add the rewards up before they could be scaled.
        view = Sequences(length, pad=True) if self.n_steps > 1 else Transitions()
        data = self._flushed().learner.sample(self._table, batch_size, view=view).data
        if self.n_steps == 1:
            return self._one_step_samples(data, scaled)
        each, taken = np.arange(batch_size), data["mask"].sum(axis=1)
        powers = np.float32(self.gamma) ** np.arange(length + 1, dtype=np.float32)
        return ReplayBufferSamples(
            _spaces.as_sampled(self._obs, data["obs"], (each, 0)),
            self._flat(data["action"][each, 0]),
            _spaces.as_sampled(self._obs, data["obs"], (each, taken)),
            data["terminated"].any(axis=1, keepdims=True).astype(np.float32),
            (scaled(data["reward"]) * powers[:-1] * data["mask"]).sum(axis=1, keepdims=True),
            powers[taken, None],
        )

    def _one_step_samples(self, data: Any, scaled: Callable[[Array], Array]) -> ReplayBufferSamples:
        return ReplayBufferSamples(
            _spaces.as_sampled(self._obs, data["obs"]),
            self._flat(data["action"]),
            _spaces.as_sampled(self._obs, data["next_obs"]),
            data["terminated"][:, None].astype(np.float32),
            scaled(data["reward"][:, None]),
        )

    def _flat(self, actions: Array) -> Array:
        return _spaces.conformed(self._action, actions).reshape(len(actions), -1)

    def _on_device(self, samples: ReplayBufferSamples) -> ReplayBufferSamples:
        if self.device is None:
            return samples
        from replay_client.integrations.torch import to_torch

        present = samples if samples.discounts is not None else samples[:-1]
        return ReplayBufferSamples(*to_torch(present, self.device))


def _resolved(device: Any) -> Any:
    if device is None:
        return None
    from replay_client.integrations.torch import to_torch  # names the extra if torch is missing

    if device == "auto":
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
    return to_torch(np.zeros(0, np.float32), device).device
