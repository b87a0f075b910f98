"""Every error that the clients and the server raise."""


class ReplayError(Exception):
    """The base of all errors raised here."""


class InvalidInputError(ReplayError, ValueError):
    """An argument, a setting or some data was refused, and nothing changed."""


class ReplayTimeoutError(ReplayError, TimeoutError):
    """A call's `timeout` passed. The message says what it was waiting for."""


class UnavailableError(ReplayError, ConnectionError):
    """A shard that the call needs has been silent for `connect_timeout`."""


class UnauthorizedError(ReplayError):
    """The server wants another token, or the TLS handshake failed."""


class LeaseLostError(ReplayError):
    """The lease lapsed or was released, so its groups are another's. The `ack` changed nothing."""


class QueueEndedError(ReplayError):
    """The queue's input has ended, and no more groups can reach this stage."""


class InputEndedError(QueueEndedError, InvalidInputError):
    """An insert came after `end_input`."""


class TableDroppedError(InvalidInputError):
    """The table was dropped, though another may have its name by now."""
