"""The protocol's version, and the refusal of what belongs to a later one."""

import functools
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from replay_common.errors import InvalidInputError

PROTOCOL = 2  # rises before an addition to replay.proto is released. Version 1 states none.
PROTOCOL_KEY = "replay-protocol"  # in the metadata of every call


class UnknownFieldError(InvalidInputError):
    """Protobuf would skip the field, and so serve something other than what was asked for."""


def refuse_unknown_fields(message: Message) -> None:
    if unknown := UnknownFieldSet(message):
        name = message.DESCRIPTOR.full_name.removeprefix("replay.v1.")
        raise UnknownFieldError(f"{name} has no field {unknown[0].field_number}")
    for name in _nested(message.DESCRIPTOR):
        value = getattr(message, name)
        if not isinstance(value, Message):
            for each in value:
                refuse_unknown_fields(each)
        elif message.HasField(name):
            refuse_unknown_fields(value)


@functools.cache
def _nested(descriptor: Any) -> list[str]:
    """The fields that hold messages. `ListFields` would copy every tensor's data."""
    return [field.name for field in descriptor.fields if field.message_type is not None]
