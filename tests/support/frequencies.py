"""Pearson's test of drawn frequencies."""

import numpy as np
import pytest

# A right sampler fails one run in a million, so even an unseeded race can't make a test flaky.
SIGNIFICANCE = 1e-6


def chi_square_p_value(drawn, probabilities):
    """How likely a fit this bad is, if the integer `i` is drawn with `probabilities[i]`.

    The probabilities need not sum to 1. A draw of something impossible gives 0.
    """
    probabilities = np.asarray(probabilities, np.float64)
    counts = np.bincount(np.asarray(drawn, np.int64), minlength=len(probabilities))
    possible = np.flatnonzero(probabilities)
    if counts[possible].sum() != len(drawn):
        return 0.0
    expected = probabilities[possible] / probabilities.sum() * len(drawn)
    if expected.min() < 5:
        raise ValueError(f"too few draws for the test: one bin expects {expected.min():.2g}")
    from scipy.special import chdtrc  # Only now, since child processes import this package too.

    misfit = np.sum((counts[possible] - expected) ** 2 / expected)
    return chdtrc(len(possible) - 1, misfit) if len(possible) > 1 else 1.0


def assert_frequencies(drawn, probabilities):
    p_value = chi_square_p_value(drawn, probabilities)
    assert p_value > SIGNIFICANCE, f"the frequencies are off (p = {p_value:.3g})"


def assert_only(drawn, chances, *wrong):
    """The draws fit `chances`, and as many draws by any of the `wrong` chances would not."""
    assert_frequencies(drawn, np.ravel(chances))
    for each in map(np.ravel, wrong):
        mistaken = np.random.default_rng(0).choice(len(each), len(drawn), p=each / each.sum())
        with pytest.raises(AssertionError, match="frequencies are off"):
            assert_frequencies(mistaken, np.ravel(chances))


def skewed(chances, which, by=0.05):
    """The same, but for some that are a little too likely."""
    changed = np.array(chances, float)
    changed[which] *= 1 + by
    return changed
