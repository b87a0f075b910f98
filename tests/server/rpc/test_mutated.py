"""The shard trusts nothing in a message."""

import functools
import random

import pytest

from replay_client import InvalidInputError
from replay_common.wire import replay_pb2 as pb
from replay_server.rpc.message_size import checked_size
from tests.server.rpc.mutated import METHODS, WIDTHS, check_call, mutated, serialized
from tests.support import KINDS, SEED, assert_names, raises_naming

EXAMPLES = {"insert": 90, "sample": 60}  # They have the most fields.


@pytest.mark.parametrize("method", METHODS)
def test_the_requests_are_taken_until_they_are_changed(method):
    for width in WIDTHS:
        assert check_call("prioritized", method, serialized, width) == []


@pytest.mark.parametrize("method", METHODS)
def test_no_request_breaks_a_shard_or_spoils_a_batch(method):
    rng = random.Random(f"{SEED} {method}")
    for _ in range(EXAMPLES.get(method, 15)):
        data = rng.randbytes(rng.randint(6, 38))
        check_call(rng.choice(KINDS), method, functools.partial(mutated, data), rng.choice(WIDTHS))


@pytest.mark.parametrize("counter", ["inserted", "sampled"])
def test_a_peers_count_cannot_overflow(counter):
    def claim_the_largest_count(requests):
        getattr(requests[0].tables["t"], counter)[0] = 2**64 - 1
        return serialized(requests)

    [reason] = check_call("prioritized", "gossip", claim_the_largest_count)
    assert_names(reason, "count", 2**64 - 1)


@pytest.mark.parametrize(
    ("view", "count", "facts"),
    [
        ({"offsets": {"paths": [{"path": "obs", "offsets": [0] * 20_000}]}}, 1, ["offsets", 16384]),
        ({"offsets": {"paths": [{"path": "obs", "offsets": [0] * 200_000}]}}, 1, ["one view"]),
        ({"offsets": {"paths": [{"path": "obs", "offsets": [0] * 16_000}]}}, 10**6, ["one batch"]),
        ({"offsets": {"paths": [{"path": "obs", "offsets": [-(2**31)]}]}}, 1, ["length"]),
        ({"offsets": {"paths": [{"path": "obs", "single": True}]}}, 1, ["obs", "one or more"]),
        ({"offsets": {}}, 1, ["paths"]),
        ({"streams": {"length": 2**32 - 1}}, 1, ["length"]),
        ({"streams": {"length": 9}}, 2**32 - 1, ["steps in one batch"]),
        ({"goals": {"frame_stack": 1, "strategy": "final", "achieved": "id"}}, 1, ["desired"]),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_view_past_any_use_is_refused(view, count, facts):
    def ask(requests):
        requests[0].draw.CopyFrom(pb.Draw(view=view, count=count))
        return serialized(requests[:1])

    [reason] = check_call("uniform", "sample", ask)
    assert_names(reason, *facts)


def test_millions_of_offsets_are_refused_before_they_are_parsed():
    request = pb.SampleRequest()
    request.draw.view.offsets.paths.add(offsets=[0] * 10_000)
    with raises_naming(InvalidInputError, "list elements"):
        checked_size(request.DESCRIPTOR, request.SerializeToString() * 500)
