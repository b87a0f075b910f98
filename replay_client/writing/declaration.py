"""Agrees with the shards on a table's schema, which the first insert of any actor fixes."""

from collections.abc import Callable

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_common.errors import InvalidInputError
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_schema, write_schema


class Declaration:
    """`agreed` hears of the schema before any caller does, with the first shard to write to."""

    def __init__(
        self,
        cluster: Cluster,
        table: str,
        deadline: Callable[[], Deadline],
        agreed: Callable[[Schema, int], None],
    ) -> None:
        self._cluster, self._table, self._deadline, self._agreed = cluster, table, deadline, agreed
        self._schema: Schema | None = None
        self._turn: int | None = None

    def known(self, episodic: bool) -> Schema | None:
        """The table's schema, if any shard has one yet. It must be of this kind."""
        if self._schema is None:
            request = pb.DeclareRequest(table=self._table, take_turn=self._turn is None)
            replies = self._cluster.ask("Declare", request, self._deadline())
            if self._turn is None:
                self._turn = replies[min(replies)].turn
            for reply in replies.values():
                self._hear(reply)
        if self._schema is not None and self._schema.episodic != episodic:
            holds, calls = "plain items", "insert or insert_batch"
            if self._schema.episodic:
                holds, calls = "episodes", "a writer or insert_episode"
            raise InvalidInputError(
                f"table {self._table!r} holds {holds}, as its first insert decided: use {calls}"
            )
        return self._schema

    def settle(self, episodic: bool, propose: Callable[[], Schema]) -> Schema:
        """The table's schema. If it has none, `propose` checks the first value and gives one."""
        while (schema := self.known(episodic)) is None:
            proposal = propose()
            self._cluster.tables[self._table].check_schema(proposal)
            request = pb.DeclareRequest(table=self._table, proposal=write_schema(proposal))
            decider = self._cluster.shards[:1]
            self._hear(self._cluster.ask("Declare", request, self._deadline(), decider)[0])
        return schema

    def _hear(self, reply: pb.DeclareResponse) -> None:
        if self._schema is None and reply.HasField("schema"):
            schema = read_schema(reply.schema)
            self._agreed(schema, self._turn or 0)
            self._schema = schema
