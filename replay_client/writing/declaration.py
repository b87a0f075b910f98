"""Agrees with the shards on a table's schema, which the first insert of any actor fixes."""

from collections.abc import Callable

from replay_client.session.link import TableLink
from replay_common.errors import InvalidInputError
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_schema, write_schema


class Declaration:
    """Calls `agreed` with the schema and this actor's turn, before any caller gets the schema.

    The turn picks the first shard to write to, so that short-lived actors spread their steps.
    """

    def __init__(self, link: TableLink, agreed: Callable[[Schema, int], None]) -> None:
        self._cluster, self._table, self._deadline = link.cluster, link.table, link.session.deadline
        self._agreed = agreed
        self._schema: Schema | None = None
        self._turn: int | None = None
        self._decider = 0
        self.max_bytes = 0  # the least room that a shard has for the table

    def existing(self, episodic: bool) -> Schema | None:
        """The table's schema, if any shard has one yet. Raises unless it matches `episodic`."""
        if self._schema is None:
            request = pb.DeclareRequest(table=self._table, take_turn=self._turn is None)
            replies = self._cluster.ask("Declare", request, self._deadline())
            if self._turn is None:
                self._turn = replies[min(replies)].turn
            self.max_bytes = min(reply.max_bytes for reply in replies.values())
            self._decider = max(reply.decider for reply in replies.values())
            for reply in replies.values():
                self._learn(reply)
        if self._schema is not None and self._schema.episodic != episodic:
            holds, calls = "plain items", "insert or insert_batch"
            if self._schema.episodic:
                holds, calls = "episodes", "a writer or insert_episode"
            raise InvalidInputError(
                f"table {self._table!r} holds {holds}, as its first insert decided: use {calls}"
            )
        return self._schema

    def declare(self, episodic: bool, propose: Callable[[], Schema]) -> Schema:
        """The table's schema. If it has none, `propose` checks the first value and gives one."""
        while (schema := self.existing(episodic)) is None:
            proposal = propose()
            self._cluster.tables[self._table].check_schema(proposal)
            if proposal.varying and not self.max_bytes:  # which a shard of version 1 doesn't tell
                raise InvalidInputError(
                    f"{proposal.fields[proposal.varying[0]]} needs version 2 of the "
                    f"protocol, and the server speaks version 1: upgrade the server"
                )
            request = pb.DeclareRequest(table=self._table, proposal=write_schema(proposal))
            decider = [self._cluster.shards[self._decider]]
            [reply] = self._cluster.ask("Declare", request, self._deadline(), decider).values()
            self._learn(reply)
        return schema

    def ask_max_bytes(self) -> int:
        request = pb.DeclareRequest(table=self._table)
        replies = self._cluster.ask("Declare", request, self._deadline())
        return int(min(reply.max_bytes for reply in replies.values()))

    def _learn(self, reply: pb.DeclareResponse) -> None:
        if self._schema is None and reply.HasField("schema"):
            schema = read_schema(reply.schema)
            self._agreed(schema, self._turn or 0)
            self._schema = schema
