"""Stopping cleanly when asked to."""

import signal

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_on_signals() -> None:
    """Make the first SIGTERM or SIGINT raise KeyboardInterrupt, and ignore those after it.

    Process 1 of a container gets only the signals that it has a handler for.
    """
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut short the shards' last writes.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
