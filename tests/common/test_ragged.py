"""`Ragged` behaves as the nested lists that it stands for."""

import pickle

import numpy as np
import pytest

from replay_client import InvalidInputError, Ragged
from tests.support import assert_identical, raises_naming

ROWS = [[1, 2], [], [3], [4, 5, 6]]


def as_lists(value):
    return [as_lists(each) for each in value] if isinstance(value, Ragged) else value.tolist()


def test_it_holds_its_rows_end_to_end():
    for ragged in Ragged(ROWS), pickle.loads(pickle.dumps(Ragged(iter(ROWS)))):
        assert_identical(ragged.values, np.arange(1, 7))
        assert_identical(ragged.lengths, np.array([2, 0, 1, 3]))
        assert_identical(ragged.offsets, np.array([0, 2, 2, 3, 6]))
        assert (len(ragged), as_lists(ragged)) == (4, ROWS)


@pytest.mark.parametrize(
    "index",
    [0, -1, np.int32(2), slice(1, 3), slice(None, None, -1), slice(0), [3, 0, 3], np.arange(4) < 2],
    ids=str,
)
def test_indexing_picks_rows(index):
    expected = np.fromiter(ROWS, object)[index]
    assert as_lists(Ragged(ROWS)[index]) == list(expected)


def test_an_empty_array_does_not_decide_the_dtype_of_other_rows():
    assert_identical(Ragged([np.array([]), np.int32([5, 6])]).values, np.int32([5, 6]))
    assert Ragged([np.zeros(0, np.int16), []]).values.dtype == np.int16


def test_it_may_have_several_leading_axes():
    ragged = Ragged.from_lengths(np.arange(1, 7), [[2, 0], [1, 3]])
    assert as_lists(ragged) == [ROWS[:2], ROWS[2:]]
    assert as_lists(ragged[:, 1]) == ROWS[1::2]
    assert ragged[1].offsets.tolist() == [0, 1, 4]
    assert ragged.padded()[0].shape == (2, 2, 3)
    with pytest.raises(IndexError):
        ragged[2]


def test_padding_goes_on_either_side_and_cuts_nothing():
    ragged = Ragged([np.int16([[1, 2]]), np.int16([[3, 4], [5, 6]])])
    array, mask = ragged.padded()
    assert_identical(array, np.int16([[[1, 2], [0, 0]], [[3, 4], [5, 6]]]))
    assert_identical(mask, np.array([[True, False], [True, True]]))
    array, mask = Ragged(ROWS[:2]).padded(3, fill=-1, side="left")
    assert array.tolist() == [[-1, 1, 2], [-1, -1, -1]]
    assert mask.tolist() == [[False, True, True], [False] * 3]
    with raises_naming(InvalidInputError, "cut", 1, 2):
        ragged.padded(1)
    with raises_naming(InvalidInputError, "fill", "int16"):
        ragged.padded(fill=np.nan)


@pytest.mark.parametrize(
    ("make", "facts"),
    [
        (lambda: Ragged.from_lengths([1, 2, 3], [1, 1]), ["add up to 2", "3 values"]),
        (lambda: Ragged.from_lengths([1], [2, -1]), ["at least 0"]),
        (lambda: Ragged.from_lengths([1], [1.0]), ["whole numbers"]),
        (lambda: Ragged.from_lengths([], [2**62] * 4), ["add up"]),
        (lambda: Ragged([1, 2]), ["first axis"]),
        (lambda: Ragged([np.zeros((1, 2)), np.zeros((1, 3))]), ["(1, 2)", "(1, 3)"]),
        (lambda: Ragged([["a"]]), ["numbers"]),
        (lambda: Ragged([np.uint64([2**63 + 1]), [1]]), ["float64", "one dtype"]),
    ],
)
def test_rows_that_make_no_ragged_are_refused(make, facts):
    with raises_naming(InvalidInputError, *facts):
        make()
