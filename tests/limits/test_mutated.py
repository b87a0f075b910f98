"""The shard trusts nothing in a message."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.limits.mutated import check_mutation


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.randoms(use_true_random=True), st.integers(8, 40))
def test_no_request_breaks_a_shard_or_spoils_a_batch(random, length):
    check_mutation(random.randbytes(length))


def test_a_peers_count_cannot_overflow():
    check_mutation(bytes.fromhex("0aef610a9a0a898b8b8b8b"))
