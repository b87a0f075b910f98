"""One module per contender, each imported only by the interpreter that has its library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from benchmarks.tapes import Array, Columns, Tape
from benchmarks.workloads import SEQUENCE_LENGTH, Workload

Setting = dict[str, int]
Draw = tuple[Columns, Array]  # data and keys


class Contender(ABC):
    """One table, set up for one workload. Closing `resources` stops whatever it started."""

    version: str
    settings: Sequence[Setting] = ({},)  # each is tried, and the fastest is kept
    sequence_frames = SEQUENCE_LENGTH + 1

    def __init__(self, workload: Workload, tape: Tape, capacity: int) -> None:
        self.workload, self.tape, self.capacity = workload, tape, capacity
        self.resources = ExitStack()

    @abstractmethod
    def fill(self) -> None:
        """Writes episodes until the table is full, laid out as suits the workload."""

    @abstractmethod
    def writer(self, setting: Setting) -> Callable[[], int]:
        """A function that writes the tape's next episode or batch, and returns its steps."""

    @abstractmethod
    def draws(self, setting: Setting) -> Iterator[Draw]:
        """Endless batches, as NumPy arrays. Nothing is fetched until the first is asked for."""

    @abstractmethod
    def update(self, keys: Array, priorities: Array) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Waits until every write and update has been applied."""

    @abstractmethod
    def inserted(self) -> int:
        """How many steps the table says that it has ever taken."""
