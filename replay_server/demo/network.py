"""A dueling Q-network for CartPole, its gradient, and Adam."""

import itertools

import numpy as np

from replay_common.arrays import Array

Parameters = list[Array]  # Each layer's matrix, then its bias.

_WIDTHS = (4, 64, 64, 3)  # An observation, two hidden layers, then a value and two advantages.
_OBS_SCALE = np.array([1.0, 1.0, 0.1, 1.0], np.float32)  # The pole's angle stays within 0.21.
# From a state's value and two advantages to the two actions' values.
_DUELING = np.array([[1.0, 1.0], [0.5, -0.5], [-0.5, 0.5]], np.float32)
# What never falling is worth, at a gamma of 0.99. Unseen states then look good and get tried.
# From 0, many runs settle for balancing the pole while the cart drifts off the track.
_INITIAL_VALUE = 100
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # Adam's usual settings.


def initial_parameters(rng: np.random.Generator) -> Parameters:
    parameters = []
    for inputs, outputs in itertools.pairwise(_WIDTHS):
        parameters += [rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)]
    parameters[-1][0] = _INITIAL_VALUE
    return [array.astype(np.float32) for array in parameters]


def action_values(parameters: Parameters, obs: Array) -> Array:
    """[batch, action]"""
    return _forward(parameters, obs)[0]


def errors_and_gradient(
    parameters: Parameters, obs: Array, actions: Array, targets: Array, weights: Array
) -> tuple[Array, Parameters]:
    """Each value's error, and the gradient of the mean of `weights * errors ** 2 / 2`."""
    values, inputs = _forward(parameters, obs)
    errors = values[np.arange(len(obs)), actions] - targets
    slope = (weights * errors / len(obs))[:, None] * _DUELING.T[actions]  # [batch, layer's outputs]
    gradient: Parameters = []
    for matrix, layer_input in zip(parameters[-2::-2], reversed(inputs), strict=True):
        gradient[:0] = layer_input.T @ slope, slope.sum(axis=0)
        slope = slope @ matrix.T * (layer_input > 0)
    return errors, gradient


def _forward(parameters: Parameters, obs: Array) -> tuple[Array, list[Array]]:
    """The actions' values, and each layer's input."""
    *hidden, (head, head_bias) = zip(parameters[::2], parameters[1::2], strict=True)
    inputs = [obs / _OBS_SCALE]
    for matrix, bias in hidden:
        inputs.append(np.maximum(inputs[-1] @ matrix + bias, 0))
    return (inputs[-1] @ head + head_bias) @ _DUELING, inputs


class Adam:
    def __init__(self, parameters: Parameters, rate: float) -> None:
        self._rate, self._steps = rate, 0
        self._means = [np.zeros_like(array) for array in parameters]
        self._squares = [np.zeros_like(array) for array in parameters]

    def step(self, parameters: Parameters, gradient: Parameters) -> Parameters:
        """Gives new arrays, so the old ones can serve as a target network without a copy."""
        self._steps += 1
        rate = self._rate * (1 - _BETA2**self._steps) ** 0.5 / (1 - _BETA1**self._steps)
        stepped = []
        for array, slope, mean, square in zip(
            parameters, gradient, self._means, self._squares, strict=True
        ):
            mean += (1 - _BETA1) * (slope - mean)
            square += (1 - _BETA2) * (slope**2 - square)
            stepped.append(array - rate * mean / (np.sqrt(square) + _EPSILON))
        return stepped
