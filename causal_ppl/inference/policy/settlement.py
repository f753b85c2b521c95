"""Giving each unit its action from one of a few plans, so that every limit holds exactly."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

GROUPS = 4_000  # of like units, which the linear program moves together
NOTHING = -1


def settle(value: np.ndarray, use: np.ndarray, room: np.ndarray, may_drop: bool) -> np.ndarray:
    """Each unit's plan, or `NOTHING`. If nothing fits and none may be dropped, the nearest plan.

    `value` is shaped (units, plans), and `use` (units, plans, limits). Ties go by position.
    """
    scale = np.abs(use).sum(0).max(0).clip(1e-300)
    use, room, units = use / scale, room / scale, np.arange(len(value))
    over = (use.sum(0) - room).clip(0).sum(1)
    nearest = np.full(len(value), np.lexsort((-value.sum(0), over))[0])
    chosen = _best_mix(value, use, room)
    if chosen is not None and (use[units, chosen].sum(0) <= room).all():
        return chosen
    if not may_drop:
        return nearest
    chosen = nearest if chosen is None else chosen
    return np.where(_kept(value[units, chosen], use[units, chosen], room), chosen, NOTHING)


def _best_mix(value: np.ndarray, use: np.ndarray, room: np.ndarray) -> np.ndarray | None:
    """The linear program's solution. The few groups that it splits take their cheapest plan."""
    gain, extra = value - value[:, :1], use - use[:, :1]
    differs, chosen = (extra != 0).any(2), np.zeros(len(value), dtype=int)
    open_ = np.flatnonzero(differs.any(1))
    if not len(open_):
        return chosen
    rate = gain[open_].sum(1) / np.abs(extra[open_]).sum((1, 2))
    open_ = open_[np.lexsort((rate, *differs[open_].T))]
    starts = np.arange(0, len(open_), -(-len(open_) // GROUPS))
    gain, extra = (np.add.reduceat(part[open_], starts) for part in (gain, extra))
    groups, plans = gain.shape
    size = np.abs(extra).max((0, 1)).clip(1e-300)
    left = ((room - use[:, 0].sum(0)) / size).clip(-2 * groups, 2 * groups)
    one_each = sparse.kron(sparse.eye_array(groups), np.ones((1, plans)))
    cost = -gain.ravel() / max(np.abs(gain).max(), 1e-300)
    found = linprog(cost, (extra / size).reshape(-1, len(size)).T, left, one_each, np.ones(groups))
    if not found.success:
        return None
    taken = np.where(found.x.reshape(gain.shape) > 1e-9, extra.sum(2), np.inf).argmin(1)
    chosen[open_] = np.repeat(taken, np.diff(starts, append=len(open_)))
    return chosen


def _kept(value: np.ndarray, use: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Drop those that give least for what they use of each limit in turn, until all hold."""
    kept = np.ones(len(value), dtype=bool)
    while (over := np.flatnonzero(use[kept].sum(0) > room)).size:
        own = use[:, over[0]]
        users = np.flatnonzero(kept & (own > 0))
        users = users[np.argsort(-value[users] / own[users], kind="stable")]
        left = room[over[0]] - own[kept & (own <= 0)].sum()
        kept[users[min((own[users].cumsum() <= left).sum(), len(users) - 1) :]] = False
        if not len(users):
            break
    return kept
