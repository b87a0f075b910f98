"""The shard trusts nothing in a message."""

import functools
import random

import pytest

from tests.server.rpc.mutated import METHODS, WIDTHS, check_call, mutated, serialized
from tests.support import KINDS, SEED, assert_names

EXAMPLES = {"insert": 90, "sample": 40}  # They have the most fields.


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
