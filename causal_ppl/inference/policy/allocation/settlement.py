"""Giving each unit one alternative, so that every limit holds exactly."""

import numpy as np
from scipy import optimize, sparse

from causal_ppl.inference.policy.allocation.choice_problem import PENALTY, TEMPERATURES, Problem

MOVES, ROUNDS = 3_000, 40  # weighed in one linear program, and how many of those at most
WHOLE_MOVES = (0, 30, 600)  # beside those of the split units, until whole choices fit
NEAR_ENOUGH = 1e-4  # of the total value
TOLERANCE = 1e-6  # of a typical use, as in the solver
GOLDEN = (5**0.5 - 1) / 2


class Conflict(Exception):
    """No choices fit the room."""

    def __init__(self, limits: np.ndarray) -> None:
        super().__init__(limits)
        self.limits = limits.tolist()


def even_lots(count: int) -> np.ndarray:
    """Numbers in [0, 1), of which any stretch is evenly spread."""
    return (np.arange(count) * GOLDEN + 0.5) % 1


def settle(problem: Problem) -> np.ndarray:
    """Each unit's alternative. Ties go by position.

    Shadow prices settle nearly all. Linear programs over the closest calls then use the room
    exactly, and an integer program settles the few units that they split.
    """
    prices = problem.prices()
    chosen = problem.drawn(prices, even_lots(len(problem.weight)))
    duals, split, count, weight = prices, chosen[:0], MOVES, problem.weight
    reached, size = weight @ problem.value[chosen], weight @ np.abs(problem.value[chosen])
    for _ in range(ROUNDS):
        moves = _closest(problem, chosen, split, (prices, duals), count)
        taken, duals, gain, fits = _relaxed(problem, chosen, moves)
        if not fits and _is_proof(problem, duals):
            raise Conflict(np.flatnonzero(duals > 1e-3 * PENALTY))
        before, reached = reached, weight @ problem.value[chosen] + gain
        split = problem.unit[moves[(taken > TOLERANCE) & (taken < 1 - TOLERANCE)]]
        chosen = _after(problem, chosen, moves[taken > 0.5])
        if fits and (len(moves) < count or abs(reached - before) <= NEAR_ENOUGH * size):
            break
        count += MOVES * (not fits)
    for count in WHOLE_MOVES:
        if not len(split) and not _excess(problem, chosen).any():
            break
        urgent = prices + PENALTY * _excess(problem, chosen)
        moves = _closest(problem, chosen, split, (prices, urgent), count)
        chosen, split = _after(problem, chosen, moves[_whole(problem, chosen, moves)]), split[:0]
    if (excess := _excess(problem, chosen)).any():
        raise Conflict(np.flatnonzero(excess | (duals > 0)))
    return chosen


def _excess(problem: Problem, chosen: np.ndarray) -> np.ndarray:
    return problem.total(chosen) > problem.room + TOLERANCE


def _after(problem: Problem, chosen: np.ndarray, moves: np.ndarray) -> np.ndarray:
    chosen = chosen.copy()
    chosen[problem.unit[moves]] = moves
    return chosen


def _is_proof(problem: Problem, duals: np.ndarray) -> bool:
    """Whether, at these prices, even the cheapest choices cost more than the room is worth."""
    prices = duals / PENALTY
    least = -problem.best(-(problem.use @ prices))
    return bool(problem.weight @ least > problem.room @ prices + TOLERANCE)


def _closest(
    problem: Problem, chosen: np.ndarray, split: np.ndarray, prices: tuple, count: int
) -> np.ndarray:
    """The alternatives of the split units, and those that lose least at each set of prices."""
    is_barred = problem.weight[problem.unit] == 0
    is_barred[chosen] = True
    is_split = np.zeros(len(chosen), dtype=bool)
    is_split[split] = True
    found = [np.flatnonzero(is_split[problem.unit] & ~is_barred)]
    # Without the noise, one large tie could take every place.
    noise = np.random.default_rng(0).random(len(is_barred), np.float32) * (10 * TEMPERATURES[-1])
    for own in prices if count else ():
        net_value = problem.net_value(own)
        loss = net_value[chosen][problem.unit] - net_value + noise
        loss[is_barred] = np.inf
        least = np.argpartition(loss, min(count, len(loss)) - 1)[:count]
        found.append(least[~is_barred[least]])
    return np.unique(np.concatenate(found))


def _program(
    problem: Problem, chosen: np.ndarray, moves: np.ndarray
) -> tuple[np.ndarray, sparse.sparray, np.ndarray]:
    """Costs, sides and bounds for making some moves, with a costly excess over each limit."""
    units, place = np.unique(problem.unit[moves], return_inverse=True)
    old, weight = chosen[units[place]], problem.weight[units[place]]
    extra = (problem.use[moves] - problem.use[old]).T * weight
    one_each = sparse.csr_array(
        (np.ones(len(moves)), (place, np.arange(len(moves)))), (len(units), len(moves))
    )
    sides = sparse.block_array([[extra, -sparse.eye_array(len(problem.room))], [one_each, None]])
    loss = weight * (problem.value[old] - problem.value[moves])
    return (
        np.append(loss, np.full(len(problem.room), PENALTY)),
        sides,
        np.append(problem.room - problem.total(chosen), np.ones(len(units))),
    )


def _relaxed(
    problem: Problem, chosen: np.ndarray, moves: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, bool]:
    """How far each move is made, the prices, the gain, and whether all limits then hold."""
    cost, sides, bounds = _program(problem, chosen, moves)
    found = optimize.linprog(cost, sides, bounds)
    taken, excess = np.split(found.x, [len(moves)])
    duals = -found.ineqlin.marginals[: len(excess)]
    return taken, duals, -float(cost[: len(moves)] @ taken), bool(excess.max() <= TOLERANCE)


def _whole(problem: Problem, chosen: np.ndarray, moves: np.ndarray) -> np.ndarray:
    cost, sides, bounds = _program(problem, chosen, moves)
    found = optimize.milp(
        cost,
        integrality=np.arange(len(cost)) < len(moves),
        constraints=optimize.LinearConstraint(sides, ub=bounds),
        options={"node_limit": 300},
    )
    return np.zeros(len(moves), dtype=bool) if found.x is None else found.x[: len(moves)] > 0.5
