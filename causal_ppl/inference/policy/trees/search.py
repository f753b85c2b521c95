"""The best small tree within limits: grow it at shadow prices, then move its tests to fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from causal_ppl.frames.bins import Bins, LevelBins
from causal_ppl.inference.policy.allocation.choice_problem import PENALTY, TEMPERATURES, Problem
from causal_ppl.inference.policy.trees import nodes
from causal_ppl.inference.policy.trees.growth import Grower, indicators
from causal_ppl.inference.policy.trees.nodes import Split, Tree

LEAF_COST = 5e-4  # of the total gain, which a leaf must add to be worth reading
PRICED_CELLS = 300_000
PRICE_ROUNDS, REGROWN_AT = 5, (0, 3)
RIVALS = 2  # actions for which a leaf is tried in two

# Of totals whose last axis holds the value, then the use of each limit.
Merit = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TreeSearch:
    """The rows must be in random order."""

    bins: list[Bins]
    codes: np.ndarray  # (columns, rows)
    table: np.ndarray  # (rows, actions, value and uses), weighted
    max_leaves: int

    @cached_property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.table))

    def totals(self, tree: Tree) -> np.ndarray:
        return self._under(tree, self.rows).sum(0, dtype=float)

    def _under(self, tree: Tree, rows: np.ndarray) -> np.ndarray:
        return self.table[rows, nodes.actions(tree, self.codes, rows)]

    def prices(self, room: np.ndarray) -> np.ndarray:
        """Those of a plan that is free to give each row its own action."""
        few = self.table[: 1 + PRICED_CELLS // self.table.shape[1]].astype(float)
        flat, unit = few.reshape(-1, few.shape[2]), np.arange(len(few)).repeat(few.shape[1])
        room = room * len(few) / len(self.table)
        problem = Problem(unit, flat[:, 0], sparse.csr_array(flat[:, 1:]), np.ones(len(few)), room)
        return problem.prices(temperatures=TEMPERATURES[:4])

    def best(self, room: np.ndarray, bonus: np.ndarray) -> tuple[Tree, np.ndarray]:
        """The tree, and the prices that it was grown at. `bonus` is in the value, for each use."""
        prices, found = self.prices(room), []
        for turn in range(PRICE_ROUNDS):
            net_gradient = np.append(1, -prices)
            if turn in REGROWN_AT:
                reward = self.table @ net_gradient.astype(np.float32)
                tree = Grower(self.bins, self.codes, reward, self.leaf_cost(bonus)).tree(
                    self.max_leaves
                )
            tree = self.improved(
                tree,
                partial(np.inner, net_gradient),
                net_gradient,
                bonus,
            )
            found.append((self.within(tree, room, prices, bonus), prices))
            excess = self.totals(tree)[1:] / room.clip(1e-9) - 1
            if (np.abs(excess) * ((excess > 0) | (prices > 0)) < 0.01).all():
                break
            step = np.abs(prices - bonus).clip(0.05) * excess.clip(-1, 1) / (2 + turn)
            prices = (prices + step).clip(0)
        return max(found, key=lambda pair: _held_to(room)(self.totals(pair[0])))

    def leaf_cost(self, bonus: np.ndarray) -> float:
        plain = self.table[:1_000] @ np.append(1, -bonus)
        return LEAF_COST * len(self.table) * float(np.abs(plain.max(1)).mean()) + 1e-9

    def within(self, tree: Tree, room: np.ndarray, prices: np.ndarray, bonus: np.ndarray) -> Tree:
        return self.improved(tree, _held_to(room), np.append(1, -prices), bonus)

    def improved(
        self, tree: Tree, merit: Merit, net_gradient: np.ndarray, bonus: np.ndarray
    ) -> Tree:
        """Make the best single change, until none helps. `worth` ranks actions and labels."""
        cost = self.leaf_cost(bonus)

        def score(tree: Tree, totals: np.ndarray) -> float:
            return float(merit(totals)) - cost * nodes.leaf_count(tree)

        for _ in range(4 * self.max_leaves + 4):
            tree = nodes.tidied(tree, self.codes, self.rows)
            totals = self.totals(tree)
            best = max(
                self._changes(tree, totals, merit, net_gradient), key=lambda pair: score(*pair)
            )
            if score(*best) <= score(tree, totals) + cost / 20:
                break
            tree = best[0]
        return nodes.tidied(tree, self.codes, self.rows)

    def _changes(
        self, tree: Tree, totals: np.ndarray, merit: Merit, net_gradient: np.ndarray
    ) -> Iterator[tuple[Tree, np.ndarray]]:
        """Each leaf's best action, and each node's best test; with the totals that they give."""
        tests = []
        for path, node, rows in nodes.walk(tree, self.codes, self.rows):
            others = totals - self._under(node, rows).sum(0, dtype=float)
            if isinstance(node, Split):
                tests.append((path, node.left, node.right, rows, others))
                continue
            own = self.table[rows]
            each = others + own.sum(0, dtype=float)
            action = int(merit(each).argmax())
            yield nodes.replaced(tree, path, action), each[action]
            if nodes.leaf_count(tree) < self.max_leaves:
                reward = own[:1_000] @ net_gradient
                gains = (reward - reward[:, [node]]).clip(0).sum(0)
                rivals = {0, int(each[:, 0].argmax()), *np.argsort(-gains)[:RIVALS].tolist()}
                tests += [(path, rival, node, rows, others) for rival in sorted(rivals - {node})]
        for path, left, right, rows, others in tests if self.bins else ():
            on_left, on_right = self._under(left, rows), self._under(right, rows)
            rest = others + on_right.sum(0, dtype=float)
            column, goes_left, reached = self._test(
                rows, on_left - on_right, rest, merit, net_gradient
            )
            yield nodes.replaced(tree, path, Split(column, goes_left, left, right)), reached

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(bins.size for bins in self.bins)])

    @cached_property
    def _indicators(self) -> sparse.csc_array:
        return indicators(self.codes, self._starts[:-1], self._starts[-1]).astype(float)

    def _test(
        self,
        rows: np.ndarray,
        change: np.ndarray,
        rest: np.ndarray,
        merit: Merit,
        net_gradient: np.ndarray,
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """The best set of one column's bins whose rows should make this change."""
        table = self._indicators[:, rows] @ np.column_stack([change, np.ones(len(rows))])
        orders = []
        for column, bins in enumerate(self.bins):
            order = np.arange(self._starts[column], self._starts[column + 1])
            if isinstance(bins, LevelBins):
                own = [
                    order[np.argsort(table[order, :-1] @ net_gradient / table[order, -1].clip(1))]
                ]
            else:
                own = [order, np.roll(order, 1)][: 1 + bins.has_missing]
            orders += [(column, way) for order in own for way in (order, order[::-1])]
        reached = rest + np.concatenate([table[order, :-1].cumsum(0) for _, order in orders])
        ends = np.cumsum([len(order) for _, order in orders])
        best = int(merit(reached).argmax())
        column, order = orders[place := int(ends.searchsorted(best, "right"))]
        goes_left = np.zeros(self.bins[column].size, dtype=bool)
        goes_left[order[: best + 1 - ends[place] + len(order)] - self._starts[column]] = True
        return column, goes_left, reached[best]


def _held_to(room: np.ndarray) -> Merit:
    return lambda totals: totals[..., 0] - PENALTY * (totals[..., 1:] - room).clip(0).sum(-1)
