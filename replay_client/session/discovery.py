"""First contact: from one address, or several, to every shard of the cluster."""

import time
from collections.abc import Iterable
from concurrent.futures import wait

from replay_client.session.deadline import Deadline
from replay_client.session.shard import Shard, log
from replay_client.transport.connection import HandshakeError
from replay_client.transport.grpc import GrpcConnection
from replay_common.addresses import join_address, split_address
from replay_common.connection import Access
from replay_common.errors import InvalidInputError, UnauthorizedError, UnavailableError
from replay_common.tls import hang_up_advice
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.versions import PROTOCOL

_ATTEMPT = 5.0  # seconds, for an address that swallows packets
_SECOND_CHANCE = 2.0  # for a shard that has only just come up

Answers = dict[Shard, pb.DescribeResponse]


def discover(
    addresses: list[str], access: Access, deadline: Deadline
) -> tuple[list[Shard], pb.DescribeResponse]:
    """The shards by index, those that are down included, and what one of them says."""

    def dial(address: str) -> Shard:
        return Shard(address, GrpcConnection(address, access))

    dialled = {address: dial(address) for address in addresses}
    shards: list[Shard] = []
    try:
        while not (answers := _describe(dialled.values(), deadline)):
            silent = list(dialled.values())
            advice = hang_up_advice(silent[0].last_error, access.tls)
            deadline.check_silent(silent, f": {advice or 'is the server running there?'}")
            time.sleep(deadline.tick)
        guide, view = next(iter(answers.items()))
        own_name = view.peers[view.place.index]
        if not view.one_host and len(addresses) < len(view.peers) and own_name not in dialled:
            # A name for the whole cluster, as a Kubernetes service has, leads elsewhere next time.
            dialled[own_name] = dial(own_name)
            answers |= _describe([dialled[own_name]], deadline)
            if dialled[own_name] not in answers:
                dialled.pop(own_name).close()
        places = _place_all(dialled, answers, guide)
        dialled |= {a: dial(a) for a in places if a not in dialled}
        found = [dialled[address] for address in places]
        answers |= _describe([s for s in found if s.address not in addresses], deadline)
        _insist(found, answers, guide, deadline)
        for shard, answer in answers.items():
            index = found.index(shard) if shard in found else answer.place.index
            _verify(shard, answer, index, guide, view)
        shards = found
    finally:
        for shard in dialled.values():
            if shard not in shards:
                shard.close()
    for index, shard in enumerate(shards):
        shard.index, shard.down_since = index, None
        if shard not in answers:
            shard.mark_down(shard.last_error)
    if (oldest := min(answer.protocol or 1 for answer in answers.values())) < PROTOCOL:
        log.warning(
            "the server at %s speaks version %d of the protocol, and this client version %d: "
            "upgrade the server",
            guide.address,
            oldest,
            PROTOCOL,
        )
    return shards, view


def _describe(shards: Iterable[Shard], deadline: Deadline, probe: Iterable[int] = ()) -> Answers:
    request = pb.DescribeRequest(probe=probe)
    timeout = min(max(deadline.connect_timeout, 1), _ATTEMPT) + 2 * bool(request.probe)
    calls = {shard: shard.connection.call("Describe", request, timeout) for shard in shards}
    while wait(calls.values(), deadline.tick).not_done:
        deadline.check(f"no answer yet from {', '.join(map(str, calls))}", answer_due=True)
    for shard, call in calls.items():
        # Only at first contact is this fatal. Later on, the other shards stand in for this one.
        if isinstance(error := call.exception(), HandshakeError):
            raise UnauthorizedError(f"TLS with {shard} failed: {error}")
    return {s: reply for s, call in calls.items() if (reply := s.reply(call)) is not None}


def _place_all(dialled: dict[str, Shard], answers: Answers, guide: Shard) -> list[str]:
    """An address for each index: the last to answer, then the user's, then what shards know."""
    view = answers[guide]
    learnt = list(view.peers)
    if view.one_host:
        host, port = split_address(guide.address)
        ports = [split_address(peer)[1] for peer in view.peers]
        learnt = [join_address(host, port + each - ports[view.place.index]) for each in ports]
    places = {answer.place.index: shard.address for shard, answer in answers.items()}
    silent = [address for address, shard in dialled.items() if shard not in answers]
    for index, address in enumerate(learnt):
        for known in (address, view.peers[index]):
            if index not in places and known in silent:
                places[index] = silent.pop(silent.index(known))
    missing = [index for index in range(len(learnt)) if index not in places]
    if len(missing) == len(silent):
        places.update(zip(missing, silent, strict=True))
    return [places.get(index, address) for index, address in enumerate(learnt)]


def _insist(shards: list[Shard], answers: Answers, guide: Shard, deadline: Deadline) -> None:
    """A shard that its peers can reach is not lost: going on without it would hide its data."""
    give_up = time.monotonic() + min(_SECOND_CHANCE, deadline.connect_timeout)
    while silent := [index for index, shard in enumerate(shards) if shard not in answers]:
        probed = _describe([guide], deadline, silent).get(guide)
        alive = [shards[index] for index in (probed.alive if probed else ())]
        if not alive:
            return
        last_try = time.monotonic() >= give_up
        answers |= _describe(alive, deadline)
        missing = [shard.address for shard in alive if shard not in answers]
        if missing and last_try:
            raise UnavailableError(
                f"{guide.address} answers, but its cluster's live shards at {', '.join(missing)} "
                f"can't be reached from here. Publish or open every shard's port, keeping their "
                f"offsets, or give the client all the addresses"
            )
        time.sleep(deadline.tick if missing else 0)


def _verify(
    shard: Shard, answer: pb.DescribeResponse, index: int, guide: Shard, view: pb.DescribeResponse
) -> None:
    if answer.cluster != view.cluster:
        raise InvalidInputError(f"{shard.address} and {guide.address} are in different clusters")
    if answer.place.index != index:
        raise InvalidInputError(
            f"{shard.address} should be shard {index} but is shard {answer.place.index}: "
            f"keep the ports' offsets, or give the client all the addresses"
        )
    ours, theirs = ({t.name: t for t in each.tables} for each in (view, answer))
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise InvalidInputError(
            f"{shard.address} and {guide.address} disagree on the settings of table "
            f"{differing[0]!r}: start every shard with the same tables"
        )
