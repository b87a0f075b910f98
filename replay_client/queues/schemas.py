"""What a client knows of the schemas of a queue's stages, and of its limit in bytes."""

from replay_client.queues.calls import Calls
from replay_common.errors import InvalidInputError
from replay_common.groups import Groups
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import parse_schema, write_schema


class Schemas:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._known: dict[int, Schema] = {}
        self.max_bytes = 0  # the queue's, once the shard was asked

    def get(self, stage: int) -> Schema | None:
        """None until a group has reached the stage."""
        return self._known.get(stage) or self.ask(stage)

    def check_room(self, groups: Groups) -> None:
        """Refuses groups that could never fit, by the limits that the shard has now."""
        try:
            groups.check_room(self._calls.spec, self.max_bytes)
        except InvalidInputError:
            self.ask(0)  # it may have restarted with higher ones
            groups.check_room(self._calls.spec, self.max_bytes)

    def ask(self, stage: int, proposal: Schema | None = None) -> Schema | None:
        """The stage's schema as the shard has it now, which is the proposal if it had none."""
        declare = pb.QueueRequest.Declare(
            stage=self._calls.spec.stages[stage],
            proposal=write_schema(proposal) if proposal else None,
        )
        response = self._calls.ask(pb.QueueRequest(declare=declare))
        self.max_bytes = response.max_bytes
        if not response.HasField("schema"):
            self._known.pop(stage, None)
            return None
        self._known[stage] = schema = parse_schema(response.schema.SerializeToString())
        return schema
