"""Runs an export or an import under progress bars, and prints its report."""

import sys
from collections.abc import Callable

from rich.console import Console
from rich.progress import Progress, TaskID

from replay_client import ReplayError
from replay_server.tools.terminal import say


class _Stoppable(Progress):
    """Raises a Ctrl-C again that landed in a destructor, as one in five does under h5py."""

    interrupted = False

    def note_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            self.interrupted = True
        else:
            sys.__unraisablehook__(unraisable)

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        super().advance(task_id, advance)


def with_progress(transfer: Callable[[Progress], list[str]]) -> None:
    try:
        with _Stoppable(console=Console(stderr=True)) as progress:
            sys.unraisablehook = progress.note_unraisable
            lines = transfer(progress)
    except ModuleNotFoundError as error:  # it names the extra
        raise ReplayError(str(error)) from None
    for line in lines:
        say(line)
