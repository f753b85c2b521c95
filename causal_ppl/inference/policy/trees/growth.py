"""Growing a tree of actions. Each node looks two tests ahead, over all pairs of coarse bins."""

import heapq
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count, product

import numpy as np
from scipy import sparse

from causal_ppl.frames.bins import Bins, LevelBins
from causal_ppl.inference.policy.trees.nodes import Split, Tree, walk

# What one look ahead takes. Its time goes with rows × columns² × actions, and bins² for the rows.
ROWS, COLUMNS, ACTIONS, COARSE_BINS = 10_000, 32, 24, 16
ACTION_ROWS = 1_000


@dataclass
class _Node:
    rows: np.ndarray
    best: dict[int, tuple[float, Tree]]  # a total and its tree, by the most leaves
    split: Split | None = None
    children: list[_Node] = field(default_factory=list)


@dataclass(frozen=True)
class Grower:
    bins: list[Bins]
    codes: np.ndarray  # (columns, rows)
    reward: np.ndarray  # (rows, actions), weighted
    leaf_cost: float

    def tree(self, max_leaves: int) -> Tree:
        """A test that several branches repeat may save leaves at the root, so that is tried too."""
        found = [self._grown(max_leaves, None)]
        every = walk(found[0][1], self.codes, np.arange(0))
        tests = [node for _, node, _ in every if isinstance(node, Split)]
        for column, times in Counter(test.column for test in tests).most_common(1):
            if times > 2 and column != tests[0].column:
                found.append(self._grown(max_leaves, next(t for t in tests if t.column == column)))
        return max(found, key=lambda pair: pair[0])[1]

    def _grown(self, max_leaves: int, first: Split | None) -> tuple[float, Tree]:
        """The best that can be put together from the nodes with most left to gain."""
        root, tickets = self._leaf(np.arange(len(self.reward))), count()
        ideal, queue = self.reward.max(1), [(0.0, next(tickets), 1, root)]
        for _ in range(2 * max_leaves if self.bins and max_leaves > 1 else 0):
            if not queue:
                break
            *_, depth, node = heapq.heappop(queue)
            is_given = first is not None and node is root
            node.split = first if is_given else self._ahead(node, min(4, max_leaves + 1 - depth))
            assert node.split is not None
            is_left = node.split.goes_left[self.codes[node.split.column, node.rows]]
            node.children = [self._leaf(node.rows[is_left]), self._leaf(node.rows[~is_left])]
            for child in node.children if depth + 2 <= max_leaves else ():
                if (regret := ideal[child.rows].sum() - child.best[1][0]) > self.leaf_cost:
                    heapq.heappush(queue, (-regret, next(tickets), depth + 1, child))
        found = self._combined(root, max_leaves)
        net = [(total - self.leaf_cost * size, tree) for size, (total, tree) in found.items()]
        return max(net, key=lambda pair: pair[0])

    def _leaf(self, rows: np.ndarray) -> _Node:
        totals = self.reward[rows].sum(0, dtype=float)
        return _Node(rows, {1: (totals.max(), int(totals.argmax()))})

    def _combined(self, node: _Node, most: int) -> dict[int, tuple[float, Tree]]:
        found = {size: pair for size, pair in node.best.items() if size <= most}
        if node.split is None or most < 2:
            return found
        lefts, rights = (self._combined(child, most - 1) for child in node.children)
        for (a, left), (b, right) in product(lefts.items(), rights.items()):
            if a + b <= most and left[0] + right[0] > found.get(a + b, (-np.inf,))[0]:
                found[a + b] = left[0] + right[0], replace(node.split, left=left[1], right=right[1])
        return found

    def _ahead(self, node: _Node, most: int) -> Split:
        """Note the node's best trees of depth two, and give the first test of the largest."""
        rows = node.rows[:ROWS]
        useful = _covering(self.reward[rows[:ACTION_ROWS]], node.best[1][1])  # type: ignore[arg-type]
        reward = self.reward[rows][:, useful]
        columns, maps = self._orderings(rows, reward - reward.mean(1, keepdims=True))
        coarse = np.stack([own[self.codes[c, rows]] for c, own in zip(columns, maps, strict=True)])

        def split(place: tuple, left: Tree = 0, right: Tree = 0) -> Split:
            return Split(columns[place[0]], maps[place[0]] <= place[1], left, right)

        ones, twos, inner = _look_ahead(coarse, reward)
        shapes = {2: [(0, 0)], 3: [(1, 0), (0, 1)], 4: [(1, 1)]}
        for size in range(2, most + 1):
            totals = np.stack([(ones, twos)[a][0] + (ones, twos)[b][1] for a, b in shapes[size]])
            shape, *root = np.unravel_index(totals.argmax(), totals.shape)
            sides = [
                split(divmod(inner[side][*root], COARSE_BINS)) if is_split else 0
                for side, is_split in enumerate(shapes[size][shape])
            ]
            node.best[size] = self._filled(split(tuple(root), *sides), node.rows)
        return split(tuple(root))

    def _filled(self, tree: Tree, rows: np.ndarray) -> tuple[float, Tree]:
        """The tree with each leaf's best action, and its total."""
        if not isinstance(tree, Split):
            return self._leaf(rows).best[1]
        is_left = tree.goes_left[self.codes[tree.column, rows]]
        left, right = (
            self._filled(tree.left, rows[is_left]),
            self._filled(tree.right, rows[~is_left]),
        )
        return left[0] + right[0], replace(tree, left=left[1], right=right[1])

    def _orderings(
        self, rows: np.ndarray, reward: np.ndarray
    ) -> tuple[list[int], list[np.ndarray]]:
        """Columns, each with a coarse bin for each of its bins; those that explain most first."""
        found, reward = list[tuple](), reward - reward.mean(0)
        for column, bins in enumerate(self.bins):
            table = indicators(self.codes[[column]][:, rows], np.array([0]), bins.size)
            sizes, sums, order = table.sum(1), table @ reward, np.arange(bins.size)
            orders = [order, np.roll(order, 1)][: 1 + getattr(bins, "has_missing", 0)]
            if isinstance(bins, LevelBins):  # along the two main ways in which levels differ
                means = sums / sizes.clip(1)[:, None]
                axes = np.linalg.svd(means * np.sqrt(sizes)[:, None], full_matrices=False)[2]
                orders = [np.argsort(means @ axis, kind="stable") for axis in axes[:2]]
            for order in orders:
                own, ordered = np.empty(bins.size, dtype=int), sizes[order]
                own[order] = (ordered.cumsum() - ordered / 2) * (COARSE_BINS - 1e-6) // len(rows)
                if np.count_nonzero(sizes) <= COARSE_BINS:
                    own[order] = ((ordered > 0).cumsum() - 1).clip(0)
                merged = np.eye(COARSE_BINS)[own].T
                explained = np.square(merged @ sums).sum(1) @ (1 / (merged @ sizes).clip(1))
                found.append((-explained, len(found), column, own))
        best = sorted(found)[:COLUMNS]
        return [item[2] for item in best], [item[3] for item in best]


def indicators(codes: np.ndarray, starts: np.ndarray, size: int) -> sparse.csc_array:
    """Shaped (bins of all columns, rows), from codes and where each column's bins start."""
    places, ends = (codes.T + starts).ravel(), np.arange(codes.shape[1] + 1) * len(codes)
    return sparse.csc_array((np.ones(len(places), np.float32), places, ends), (size, len(ends) - 1))


def _covering(reward: np.ndarray, first: int) -> list[int]:
    """A few actions that between them serve these rows nearly as well as all do."""
    if reward.shape[1] <= ACTIONS:
        return list(range(reward.shape[1]))
    chosen, reached = [first], reward[:, first]
    while len(chosen) < ACTIONS and (gains := (reward - reached[:, None]).clip(0).sum(0)).any():
        chosen.append(int(gains.argmax()))
        reached = np.maximum(reached, reward[:, chosen[-1]])
    return chosen


def _look_ahead(coarse: np.ndarray, reward: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each side of each test: its best total as a leaf, and with one more test, and which.

    All are shaped (sides, columns, bins).
    """
    count, bins, shape = len(coarse), COARSE_BINS, (2, len(coarse), COARSE_BINS)
    ones, twos, inner = np.empty(shape), np.empty(shape), np.empty(shape, dtype=int)
    for column, own in enumerate(coarse):
        table = indicators(coarse + own * count * bins, np.arange(count) * bins, count * bins**2)
        # Actions come first, since a maximum over the first axis is the fastest.
        sums = (table @ reward).T.reshape(-1, bins, count, bins).copy().cumsum(1).cumsum(3)
        for side, below in enumerate((sums, sums[:, -1:] - sums)):
            totals = (below.max(0) + (below[..., -1:] - below).max(0)).reshape(bins, -1)
            ones[side, column] = below[:, :, 0, -1].max(0)
            twos[side, column], inner[side, column] = totals.max(1), totals.argmax(1)
    return ones, twos, inner
