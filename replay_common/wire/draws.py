"""Requests for draws, and their views, in messages."""

import functools
import importlib

from replay_common import limits
from replay_common.views.view import View
from replay_common.wire import replay_pb2 as pb


@functools.lru_cache(maxsize=256)
def write_draw(
    view: View | None,
    count: int,
    distinct: bool,
    admitted: bool,
    fields: tuple[str, ...],
    newest: int,
) -> bytes:
    """A serialized request for a draw whose large fields stay in chunks."""
    draw = pb.Draw(
        view=write_view(view),
        count=count,
        distinct=distinct,
        admitted=admitted,
        chunks=True,
        fields=fields,
        newest=newest,
    )
    return pb.SampleRequest(draw=draw).SerializeToString()


def write_view(view: View | None) -> pb.View:
    """None asks for the table's default."""
    if view is None:
        return pb.View()
    message = pb.View(**{view.name: view.options()})
    getattr(message, view.name).SetInParent()  # even if it has no options
    return message


def read_view(message: pb.View) -> View | None:
    data = message.SerializeToString()
    limits.within("bytes in one view, with its paths and offsets", len(data), limits.MAX_VIEW_BYTES)
    return _parse_view(data)


@functools.lru_cache(maxsize=64)
def _parse_view(data: bytes) -> View | None:
    message = pb.View.FromString(data)
    if (name := message.WhichOneof("kind")) is None:
        return None
    given = getattr(message, name)
    # The protocol is the one list of views. Each has a module and a class named as they are there.
    module = importlib.import_module(f"replay_common.views.{name}")
    view_type: type[View] = getattr(module, given.DESCRIPTOR.name)
    fields = given.DESCRIPTOR.fields_by_name
    return view_type.from_options({option: getattr(given, option) for option in fields})
