"""First contact: from one address, or several, to every shard of the cluster."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import wait

from replay_client.session.deadline import Deadline
from replay_client.session.shard import Shard, log
from replay_client.transport.choice import connect
from replay_client.transport.connection import HandshakeError
from replay_common.addresses import join_address, split_address
from replay_common.connection import Access
from replay_common.errors import InvalidInputError, UnauthorizedError, UnavailableError
from replay_common.tls import hang_up_advice
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.versions import PROTOCOL

_ATTEMPT_TIMEOUT = 5.0  # seconds, for an address that swallows packets
_PROBE_TIMEOUT = 2.0  # seconds more, when the shard has to ask its peers
_RETRY_FOR = 2.0  # seconds, for a shard that has only just come up

Answers = dict[Shard, pb.DescribeResponse]


def discover(
    addresses: list[str], access: Access, deadline: Deadline
) -> tuple[list[Shard], Sequence[pb.TableSpec]]:
    """The shards by index, those that are down included, and the tables that they serve."""

    def dial(address: str) -> Shard:
        return Shard(address, connect(address, access))

    dialled = {address: dial(address) for address in addresses}
    shards: list[Shard] = []
    try:
        while not (answers := _describe(dialled.values(), deadline)):
            silent = list(dialled.values())
            advice = hang_up_advice(silent[0].last_error, access.tls)
            deadline.check_silent(silent, f": {advice or 'is the server running there?'}")
            time.sleep(deadline.interval)
        contact, layout = next(iter(answers.items()))
        own_name = layout.peers[layout.place.index]
        if not layout.one_host and len(addresses) < len(layout.peers) and own_name not in dialled:
            # A name for the whole cluster, as a Kubernetes service has, may lead to another shard
            # next time, so prefer this shard's own name.
            dialled[own_name] = dial(own_name)
            answers |= _describe([dialled[own_name]], deadline)
            if dialled[own_name] not in answers:
                dialled.pop(own_name).close()
        places = _addresses_by_index(dialled, answers, contact)
        dialled |= {a: dial(a) for a in places if a not in dialled}
        found = [dialled[address] for address in places]
        answers |= _describe([s for s in found if s.address not in addresses], deadline)
        _reach_live_shards(found, answers, contact, deadline)
        for shard, answer in answers.items():
            index = found.index(shard) if shard in found else answer.place.index
            _verify(shard, index, answers, contact)
        shards = found
    finally:
        for shard in dialled.values():
            if shard not in shards:
                shard.close()
    for index, shard in enumerate(shards):
        shard.index, shard.down_since = index, None
        if shard not in answers:
            shard.mark_down(shard.last_error)
        else:
            shard.connection.described(answers[shard])
    if (oldest := min(answer.protocol or 1 for answer in answers.values())) < PROTOCOL:
        log.warning(
            "the server at %s speaks version %d of the protocol, and this client version %d: "
            "upgrade the server",
            contact.address,
            oldest,
            PROTOCOL,
        )
    return shards, layout.tables


def _describe(shards: Iterable[Shard], deadline: Deadline, probe: Iterable[int] = ()) -> Answers:
    request = pb.DescribeRequest(probe=probe)
    timeout = min(max(deadline.connect_timeout, 1), _ATTEMPT_TIMEOUT)
    if request.probe:
        timeout += _PROBE_TIMEOUT
    calls = {shard: shard.connection.call("Describe", request, timeout) for shard in shards}
    while wait(calls.values(), deadline.interval).not_done:
        deadline.check(f"no answer yet from {', '.join(map(str, calls))}", answer_due=True)
    for shard, call in calls.items():
        # Only at first contact is this fatal. Later on, the other shards stand in for this one.
        if isinstance(error := call.exception(), HandshakeError):
            raise UnauthorizedError(f"TLS with {shard} failed: {error}")
    return {s: reply for s, call in calls.items() if (reply := s.reply(call)) is not None}


def _addresses_by_index(dialled: dict[str, Shard], answers: Answers, contact: Shard) -> list[str]:
    """Prefers an address that answered, then one that the user gave, then what `contact` says."""
    layout = answers[contact]
    reported = list(layout.peers)
    if layout.one_host:
        host, port = split_address(contact.address)
        ports = [split_address(peer)[1] for peer in layout.peers]
        reported = [join_address(host, port + each - ports[layout.place.index]) for each in ports]
    places = {answer.place.index: shard.address for shard, answer in answers.items()}
    silent = [address for address, shard in dialled.items() if shard not in answers]
    for index, address in enumerate(reported):
        for known in (address, layout.peers[index]):
            if index not in places and known in silent:
                places[index] = silent.pop(silent.index(known))
    missing = [index for index in range(len(reported)) if index not in places]
    if len(missing) == len(silent):
        places.update(zip(missing, silent, strict=True))
    return [places.get(index, address) for index, address in enumerate(reported)]


def _reach_live_shards(
    shards: list[Shard], answers: Answers, contact: Shard, deadline: Deadline
) -> None:
    """Retries the silent shards that `contact` can reach: leaving them out would hide data."""
    give_up = time.monotonic() + min(_RETRY_FOR, deadline.connect_timeout)
    while silent := [index for index, shard in enumerate(shards) if shard not in answers]:
        probed = _describe([contact], deadline, silent).get(contact)
        alive = [shards[index] for index in (probed.alive if probed else ())]
        if not alive:
            return
        last_try = time.monotonic() >= give_up
        answers |= _describe(alive, deadline)
        missing = [shard.address for shard in alive if shard not in answers]
        if missing and last_try:
            raise UnavailableError(
                f"{contact.address} answers, but its cluster's live shards at {', '.join(missing)} "
                f"can't be reached from here. Publish or open every shard's port, keeping their "
                f"offsets, or give the client all the addresses"
            )
        time.sleep(deadline.interval if missing else 0)


def _verify(shard: Shard, index: int, answers: Answers, contact: Shard) -> None:
    answer, layout = answers[shard], answers[contact]
    if answer.cluster != layout.cluster:
        raise InvalidInputError(f"{shard.address} and {contact.address} are in different clusters")
    if answer.place.index != index:
        raise InvalidInputError(
            f"{shard.address} should be shard {index} but is shard {answer.place.index}: "
            f"keep the ports' offsets, or give the client all the addresses"
        )
    ours, theirs = ({t.name: t for t in each.tables} for each in (layout, answer))
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if differing and answer.digest == layout.digest and not (answer.busy or layout.busy):
        raise InvalidInputError(
            f"{shard.address} and {contact.address} disagree on the settings of table "
            f"{differing[0]!r}: start every shard with the same tables"
        )
