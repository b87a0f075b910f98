"""Stopping cleanly when asked to."""

import signal


def stop_on_signals() -> None:
    """Make the first SIGTERM, SIGINT or SIGHUP raise KeyboardInterrupt, and ignore those after it.

    Process 1 of a container gets only the signals that it has a handler for.
    """
    for number in _stop_signals():
        signal.signal(number, _interrupt)


def _stop_signals() -> list[signal.Signals]:
    # Windows has no SIGHUP, and nohup asks that it stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM]


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut short the shards' last writes.
    for number in _stop_signals():
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
