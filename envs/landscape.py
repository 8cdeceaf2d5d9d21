"""Smooth random functions on [0, 1]^d whose mean under reflected Gaussian noise has a closed form.

A landscape is the cosine series sum_k c_k prod_j cos(pi k_j x_j). Each term is even and 2-periodic in every
coordinate, so reflection at the boundary does not change it, and noise with standard deviation sigma only
multiplies its mean by exp(-(pi sigma |k|)^2 / 2).
"""

import numpy as np
from numpy.random import Generator

from mafqi.envs.game import Array

# NumPy converts a Python scalar on every call, so the per-step code keeps its constants as 0-d arrays.
_HALF, _TWO = np.array(0.5, np.float32), np.array(2, np.float32)
_MIN_RECURRENCE_BATCH = 640  # in a smaller batch, the recurrence's NumPy calls cost more than they save
_ZERO_WAVE, _CONJUGATE = np.array([[1, 0], [1, -1]], np.float32).reshape(2, 2, 1, 1, 1)


class Basis:
    """The terms of a landscape: every k with 0 < sum(k) <= 3 on one axis or on two adjacent axes.

    A term is the mean of one or two plane waves, and a shifted wave is a linear combination of the wave's
    cosine and sine. So one `cos` call and one matrix product evaluate a landscape at x and at every shift.
    """

    def __init__(self, dim: int) -> None:
        axes = np.eye(dim)
        single = [p * axes[j] for j in range(dim) for p in (1, 2, 3)]
        pairs = [(p * axes[j], q * axes[j + 1]) for j in range(dim - 1) for p, q in ((1, 1), (1, 2), (2, 1))]
        self._k = np.array(single + [u + v for u, v in pairs])  # (term, axis)
        self._wave_vectors = np.pi * np.array([*self._k, *(u - v for u, v in pairs)])  # (wave, axis)
        self._term_indices = np.r_[: len(self._k), len(single) : len(self._k)]  # (wave,)
        self._wave_weights = 1 / np.bincount(self._term_indices)[self._term_indices]
        self._frequencies = np.tile(self._wave_vectors, (2, 1)).astype(np.float32)
        self._phases = np.repeat([0, np.pi / 2], len(self._wave_vectors))[:, None].astype(np.float32)
        self.n_features = len(self._phases)
        self._cosine_frequencies = self._frequencies[: len(self._wave_vectors)]

    def sample_coefficients(self, n_agents: int, rng: Generator) -> Array:
        """Return coefficients (N, term) of correlated landscapes, each with unit variance on [0, 1]^d."""
        normal = rng.standard_normal((1 + n_agents, len(self._k)))
        coefficients = (normal[0] + 0.6 * normal[1:]) / np.linalg.norm(self._k, axis=1)
        variance = coefficients**2 @ 0.5 ** np.count_nonzero(self._k, axis=1)
        normalized: Array = coefficients / np.sqrt(variance)[:, None]
        return normalized

    def compute_damping(self, std: float) -> Array:
        """Return the factor by which noise with standard deviation `std` scales each term's mean."""
        factor: Array = np.exp(-0.5 * (np.pi * std) ** 2 * (self._k**2).sum(axis=1))
        return factor

    def compute_terms(self, x: Array) -> Array:
        """Return the value of each term at the point `x`."""
        values: Array = np.cos(np.pi * self._k * x).prod(axis=1)
        return values

    def compute_weights(self, coefficients: Array, shifts: Array) -> Array:
        """Return (N, shift, feature) weights. Times the features of x, they give the values at x + shift."""
        amplitude = (coefficients[:, self._term_indices] * self._wave_weights)[:, None]
        angle = shifts @ self._wave_vectors.T
        return np.concatenate([amplitude * np.cos(angle), amplitude * np.sin(angle)], -1).astype(np.float32)

    def compute_features(self, x: Array) -> Array:
        """Map (n, N, d) to (N, feature, n). NumPy's cosine is fastest in float32 and along a long axis."""
        if len(x) >= _MIN_RECURRENCE_BATCH:
            return self._compute_features_by_recurrence(x)
        angle: Array = self._frequencies @ x.transpose(1, 2, 0)
        angle += self._phases
        features: Array = np.cos(angle, angle)
        return features

    def _compute_features_by_recurrence(self, x: Array) -> Array:
        """The same features from a quarter of the cosines, by w(a + b) = 2 cos(b) w(a) - w(a - b).

        w(a) is the pair (cos a, -sin a). With angles u and v on adjacent axes, `sum_12` is w(u + 2v).
        """
        n, n_agents, dim = x.shape
        waves = np.empty((2, len(self._wave_vectors) // 3, 3, n_agents, n), np.float32).swapaxes(1, 2)
        w1, w2, w3 = waves[:, :, :dim].swapaxes(0, 1)  # each is (pair, axis, N, n)
        sum_11, sum_12, sum_21 = waves[:, :, dim : 2 * dim - 1].swapaxes(0, 1)
        difference_11, difference_12, difference_21 = waves[:, :, 2 * dim - 1 :].swapaxes(0, 1)
        angle = np.multiply(x.T, np.float32(np.pi), order="C")
        for wave, argument in ((w1, angle), (sum_11, angle[:-1] + angle[1:])):
            np.cos(argument, wave[0])
            np.sin(-argument, wave[1])
        factor = _TWO * w1[0]
        factor_u, factor_v, wave_u, wave_v = factor[:-1], factor[1:], w1[:, :-1], w1[:, 1:]
        for result, twice_cosine, current, previous in (
            (w2, factor, w1, _ZERO_WAVE),
            (w3, factor, w2, w1),
            (difference_11, factor_v, wave_u, sum_11),
            (sum_12, factor_v, sum_11, wave_u),
            (difference_12, factor_v, difference_11, wave_u),
            (sum_21, factor_u, sum_11, wave_v),
            (difference_21, factor_u, difference_11, wave_v * _CONJUGATE),
        ):
            np.multiply(twice_cosine, current, result)
            result -= previous
        return waves.swapaxes(1, 2).reshape(self.n_features, n_agents, n).swapaxes(0, 1)

    def compute_unshifted_weights(self, coefficients: Array) -> Array:
        """Return (N, 1, wave) weights for `evaluate_unshifted`."""
        weights: Array = (coefficients[:, self._term_indices] * self._wave_weights)[:, None]
        return weights.astype(np.float32)

    def evaluate_unshifted(self, weights: Array, x: Array) -> Array:
        """Return the landscapes at `x` itself, (N, n). Without a shift the sine features are not needed."""
        angle = self._cosine_frequencies @ x.transpose(1, 2, 0)
        values: Array = (weights @ np.cos(angle, angle))[:, 0]
        return values


def sample_reflected_normal(mean: Array, std: Array, rng: Generator) -> Array:
    """Sample a normal distribution in float32, and reflect the result into [0, 1]."""
    x: Array = rng.standard_normal(mean.shape, np.float32)
    x *= std
    x += mean
    x -= _TWO * np.rint(_HALF * x)
    reflected: Array = np.abs(x, x)
    return reflected
