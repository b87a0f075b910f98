"""The protocol's version, and the refusal of what belongs to a later one."""

import functools
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from replay_common.errors import InvalidInputError

PROTOCOL = 3  # rises before an addition to replay.proto is released. Version 1 states none.
PROTOCOL_KEY = "replay-protocol"  # in the metadata of every call


class UnknownFieldError(InvalidInputError):
    """Protobuf would skip the field, and so serve something other than what was asked for."""


def refuse_unknown_fields(message: Message) -> None:
    if unknown := UnknownFieldSet(message):
        name = message.DESCRIPTOR.full_name.removeprefix("replay.v1.")
        raise UnknownFieldError(f"{name} has no field {unknown[0].field_number}")
    for name, single in _nested(message.DESCRIPTOR):
        if not single:
            for each in getattr(message, name):
                refuse_unknown_fields(each)
        elif message.HasField(name):
            refuse_unknown_fields(getattr(message, name))


def refuse_unknown_bytes(message: Message, raw: bytes) -> None:
    """The same for a message that was parsed from `raw`, and quicker if that is small."""
    message.DiscardUnknownFields()
    if message.ByteSize() != len(raw):
        refuse_unknown_fields(message.FromString(raw))


@functools.cache
def _nested(descriptor: Any) -> list[tuple[str, bool]]:
    """The fields that hold messages, and whether each holds a single one.

    `ListFields` would copy every tensor's data.
    """
    return [(each.name, each.has_presence) for each in descriptor.fields if each.message_type]
