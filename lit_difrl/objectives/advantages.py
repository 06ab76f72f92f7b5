"""Advantages: against a group's other samples, and through a response's rounds."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]


def group_advantages(rewards: ArrayLike, standardize: bool) -> Values:
    """Rewards less their mean, optionally over their standard deviation."""
    values = np.asarray(rewards, np.float64)
    # From the first, so that equal rewards give exactly 0.
    centred = values - values[0]
    centred -= centred.mean()
    return centred / (centred.std() + 1e-6) if standardize else centred


def on_last_round(rounds: ArrayLike, cut: int, reward: float) -> Values:
    """`reward` at each token of the last round that revealed one of the first `cut` tokens."""
    rounds = np.asarray(rounds)
    return np.where(rounds == rounds[:cut].max(), reward, 0.0)


def returns_and_advantages(
    rounds: ArrayLike, rewards: Values, values: Values, gamma: float, lam: float
) -> tuple[Values, Values]:
    """Step-level GAE, from each token's round, reward and value to its return and advantage."""
    _, time, counts = np.unique(rounds, return_inverse=True, return_counts=True)
    mean_reward = np.bincount(time, rewards) / counts
    mean_value = np.append(np.bincount(time, values) / counts, 0.0)
    returns, advantages = np.zeros((2, len(counts) + 1))
    for t in reversed(range(len(counts))):
        returns[t] = mean_reward[t] + gamma * returns[t + 1]
        td_error = mean_reward[t] + gamma * mean_value[t + 1] - mean_value[t]
        advantages[t] = td_error + gamma * lam * advantages[t + 1]
    after = time + 1
    return (
        rewards + gamma * returns[after],
        rewards - values + gamma * mean_value[after] + gamma * lam * advantages[after],
    )
