"""The best action for each row under a shared budget, given every action's gain and cost."""

from collections.abc import Iterable

import numpy as np
import pandas as pd


def _frontier(gain: np.ndarray, cost: np.ndarray, first_row: int) -> pd.DataFrame:
    """The actions that no cheaper one beats, by row and rising cost. Action -1 does nothing."""
    gain, cost = np.pad(gain, ((0, 0), (1, 0))), np.pad(cost, ((0, 0), (1, 0)))
    dearest = np.take_along_axis(cost, gain.argmax(1)[:, None], 1)
    row, action = np.nonzero((gain >= 0) & (cost <= dearest))
    options = pd.DataFrame({"row": first_row + row, "action": action - 1})
    options = options.assign(gain=gain[row, action], cost=cost[row, action])
    options = options.iloc[np.lexsort((options.cost, options.row))]
    return options[options.gain == options.groupby("row").gain.cummax()]


def allocate(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], budget: float | None
) -> tuple[np.ndarray, float]:
    """Each row's action (-1 for none) and the shadow price of cost.

    `chunks` yields net gains and non-negative costs, both of shape (rows, actions).
    """
    if budget is None:
        return np.concatenate([np.where(g.max(1) > 0, g.argmax(1), -1) for g, _ in chunks]), 0.0
    if budget < 0:
        raise ValueError(f"The budget must not be negative; got {budget}.")
    frontiers, n = [], 0
    for gains, costs in chunks:
        frontiers.append(_frontier(gains, costs, n))
        n += len(gains)
    options = pd.concat(frontiers, ignore_index=True)
    action, cost = options.action.to_numpy(), options.cost.to_numpy()

    def choose(price: float) -> np.ndarray:
        return (options.gain - price * cost).groupby(options.row).idxmax().to_numpy()

    if cost[choose(0)].sum() <= budget:
        return action[choose(0)], 0.0
    low, high = 0.0, 1.0
    while cost[choose(high)].sum() > budget:
        low, high = high, 2 * high
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if cost[choose(middle)].sum() > budget else (low, middle)
    # Rows that are indifferent at the price take the dearer action while money remains.
    cheap, dear = choose(high), choose(low)
    affordable = np.cumsum(cost[dear] - cost[cheap]) <= budget - cost[cheap].sum()
    return action[np.where(affordable, dear, cheap)], high
