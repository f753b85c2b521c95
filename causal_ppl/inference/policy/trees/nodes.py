"""Decision trees on binned columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

type Tree = int | Split  # a leaf is its action
type Path = tuple[bool, ...]  # true for a turn to the left


@dataclass(frozen=True, eq=False)
class Split:
    column: int
    goes_left: np.ndarray  # for each of the column's bins
    left: Tree
    right: Tree


def walk(
    tree: Tree, codes: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[Path, Tree, np.ndarray]]:
    """Every node with the rows that reach it. `codes` is shaped (columns, rows)."""
    yield (), tree, rows
    if isinstance(tree, Split):
        is_left = tree.goes_left[codes[tree.column, rows]]
        for turn, side in ((True, tree.left), (False, tree.right)):
            for path, node, own in walk(side, codes, rows[is_left == turn]):
                yield (turn, *path), node, own


def leaves(tree: Tree, codes: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((node, own) for _, node, own in walk(tree, codes, rows) if not isinstance(node, Split))


def actions(tree: Tree, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    found = np.empty(codes.shape[1], dtype=int)
    for action, own in leaves(tree, codes, rows):
        found[own] = action
    return found[rows]


def leaf_of(tree: Tree, codes: np.ndarray) -> np.ndarray:
    """Each row's leaf, by its place in `leaves`."""
    found = np.empty(codes.shape[1], dtype=int)
    for place, (_, rows) in enumerate(leaves(tree, codes, np.arange(len(found)))):
        found[rows] = place
    return found


def leaf_count(tree: Tree) -> int:
    return leaf_count(tree.left) + leaf_count(tree.right) if isinstance(tree, Split) else 1


def replaced(tree: Tree, path: Path, node: Tree) -> Tree:
    if not path:
        return node
    assert isinstance(tree, Split)
    if path[0]:
        return replace(tree, left=replaced(tree.left, path[1:], node))
    return replace(tree, right=replaced(tree.right, path[1:], node))


def tidied(tree: Tree, codes: np.ndarray, rows: np.ndarray) -> Tree:
    """Without the tests that part no rows, or that lead to one action either way."""
    if not isinstance(tree, Split):
        return tree
    is_left = tree.goes_left[codes[tree.column, rows]]
    if is_left.all() or not is_left.any():
        return tidied(tree.left if is_left.any() else tree.right, codes, rows)
    left, right = tidied(tree.left, codes, rows[is_left]), tidied(tree.right, codes, rows[~is_left])
    return left if left == right else replace(tree, left=left, right=right)


def conditions(tree: Tree) -> Iterator[dict[int, np.ndarray]]:
    """For each leaf, in the order of `leaves`: the bins of each tested column that lead to it."""
    if not isinstance(tree, Split):
        yield {}
        return
    for inside, side in ((tree.goes_left, tree.left), (~tree.goes_left, tree.right)):
        for below in conditions(side):
            yield (
                {tree.column: inside} | below | {tree.column: inside & below.get(tree.column, True)}
            )
