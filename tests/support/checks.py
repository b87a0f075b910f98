"""Assertions about errors and nested data."""

import contextlib
import re

import numpy as np
import pytest


def assert_names(message, *facts):
    """Require each fact as a whole word or number, with or without thousands separators."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(message))
    for fact in facts:
        pattern = rf"(?<![^\W_]){re.escape(str(fact))}(?![^\W_])"
        assert re.search(pattern, text, re.IGNORECASE), f"{text!r} does not name {fact!r}"


@contextlib.contextmanager
def raises_naming(error_type, *facts):
    with pytest.raises(error_type) as caught:
        yield caught
    assert_names(caught.value, *facts)


def assert_identical(actual, expected, path="data"):
    """Require the same nesting, dtypes, shapes and bits."""
    if isinstance(expected, dict):
        assert type(actual) is dict, path
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_identical(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, tuple | list):
        assert type(actual) is type(expected), path
        assert len(actual) == len(expected), path
        for index, part in enumerate(expected):
            assert_identical(actual[index], part, f"{path}[{index}]")
    elif hasattr(expected, "lengths"):  # a Ragged, which the released packages can't import
        assert type(actual) is type(expected), path
        assert_identical(actual.lengths, expected.lengths, f"{path}.lengths")
        assert_identical(actual.values, expected.values, f"{path}.values")
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        contents = np.ndarray.tolist if expected.dtype == object else np.ndarray.tobytes
        same_bits = contents(actual) == contents(expected)
        assert same_bits, f"{path} is {actual!r}, not {expected!r}"


def map_leaves(function, nest):
    if isinstance(nest, dict):
        return {key: map_leaves(function, part) for key, part in nest.items()}
    if isinstance(nest, tuple | list):
        return type(nest)(map_leaves(function, part) for part in nest)
    return function(nest)
