"""Sharing a costly test's cases between `make test` and the slow tests."""

import itertools

import pytest


def cases(*axes, quick):
    """Every combination of the axes' values. All are marked slow but those in `quick`."""
    combinations = list(itertools.product(*axes))
    assert set(quick) <= set(combinations)
    return [
        pytest.param(*each, marks=() if each in quick else pytest.mark.slow)
        for each in combinations
    ]
