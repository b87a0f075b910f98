"""Pool against a dict."""

import numpy as np

from replay_server.core.store.pool import Pool


def test_entries_keep_their_values_and_give_back_their_room():
    rng, entries, twin = np.random.default_rng(0), Pool(value=np.int64), {}
    for wanted in [3000] * 30 + [10] * 300:  # the oldest go first, as in a ring
        count = int(rng.integers(0, wanted // 5 + 1))
        numbers = entries.allocate(count)
        assert not {0, *twin} & set(numbers.tolist()) and not entries["value"][numbers].any()
        entries["value"][numbers] = values = rng.integers(1, 99, count)
        twin |= zip(numbers.tolist(), values.tolist(), strict=True)
        oldest = list(twin)[:-wanted][: 100 + count]
        entries.free(np.array(oldest, np.int64))
        for number in oldest:
            del twin[number]
        assert len(entries) == len(twin)
        assert entries["value"][list(twin)].tolist() == list(twin.values())
    assert len(entries["value"]) < 100


def test_a_column_may_hold_nothing():
    entries = Pool(empty=(np.uint8, (0,)))
    assert entries["empty"][entries.allocate(0)].shape == (0, 0)
