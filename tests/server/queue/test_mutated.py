"""A queue trusts nothing in a message."""

import functools
import random

import pytest

from tests.server.queue.mutated import ACTIONS, check_call
from tests.server.rpc.mutated import mutated, serialized
from tests.support import SEED


@pytest.mark.parametrize("action", ACTIONS)
def test_a_request_is_taken_until_it_is_changed_and_then_breaks_nothing(action):
    assert check_call(action, serialized) is None
    rng = random.Random(f"{SEED} {action}")
    for _ in range(10):
        check_call(action, functools.partial(mutated, rng.randbytes(rng.randint(6, 38))))
