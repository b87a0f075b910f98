"""Stopping cleanly when asked to."""

import signal

_STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
# Windows has no SIGHUP, and nohup asks that it stay ignored.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
    _STOP_SIGNALS.append(signal.SIGHUP)


def stop_on_signals() -> None:
    """Make the first SIGTERM, SIGINT or SIGHUP raise KeyboardInterrupt, and ignore those after it.

    Process 1 of a container gets only the signals that it has a handler for.
    """
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut short the shards' last writes.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
