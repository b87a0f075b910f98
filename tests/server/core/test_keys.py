import numpy as np
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from replay_server.core.keys import Keys
from tests.support import SEED

# A start loses some of the newest steps, then inserts some and evicts some.
counts = st.integers(0, 6)
starts = st.lists(st.tuples(counts, counts, counts, st.integers(0, 2**52 - 1)), max_size=8)


@seed(SEED)
@settings(database=None, deadline=None, max_examples=150)
@given(starts, st.sampled_from([(0, 1), (2, 3), (255, 256)]))
def test_a_key_names_one_step_over_any_starts(starts, place):
    shard, shards = place
    keys, tail, held, gone = Keys(shard, shards), 0, [], []
    for lost, inserted, evicted, entropy in starts:
        kept = max(len(held) - lost, 0)
        held, gone = held[:kept], gone + held[kept:]
        keys.begin(tail, tail + kept, entropy)
        held += keys.of(tail + kept + np.arange(inserted)).tolist()
        tail += len(held[:evicted])
        held, gone = held[evicted:], gone + held[:evicted]

        positions = tail + np.arange(len(held))
        assert len(set(held + gone)) == len(held + gone)
        assert all(key >= 0 and key % shards == shard for key in held)
        assert keys.of(positions).tolist() == held
        assert keys.positions(np.array(held, np.int64)).tolist() == positions.tolist()
        foreign = [key + 1 for key in held if shards > 1] + [-1, -(2**63), 2**63 - 1]
        assert not np.isin(keys.positions(np.array(gone + foreign)), positions).any()
