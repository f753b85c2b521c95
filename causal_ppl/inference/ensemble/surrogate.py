"""A few products of tests and slopes that reproduce a prediction: stepwise least squares."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
from scipy import sparse

from causal_ppl.frames.anonymity import MIN_GROUP
from causal_ppl.frames.shapes import Column, Shape

MOST_FACTORS, MOST_SLOPES, MOST_COLUMNS = 3, 2, 60
LEAST_GAIN = 0.01  # of the variance, for a part to be worth its line
# What each further factor, and each threshold, leaves of a part's gain, so simple ones win ties.
PER_FACTOR, PER_KNOT = 0.92, 0.96
TRIED = 200  # of the best extensions, before none is taken to be readable

type Product = tuple[int, ...]  # places among all columns' shapes


class Surrogate:
    """The search, on the rows of some columns. `is_readable` may turn a long product down."""

    def __init__(
        self,
        columns: Sequence[Column],
        target: np.ndarray,
        weight: np.ndarray,
        is_readable: Callable[[Sequence[Shape]], bool],
    ) -> None:
        self.root = np.sqrt(weight / weight.sum())
        centred = self.root * (target - self.root**2 @ target)
        self.target, self.is_readable = centred / np.linalg.norm(centred), is_readable
        columns = sorted(columns, key=self._relevance, reverse=True)[:MOST_COLUMNS]
        self.shapes = [(own, place) for own in columns for place in range(len(own.level))]
        self.ease = np.array([PER_KNOT if k or not own.slopes else 1.0 for own, k in self.shapes])
        # Of a shape and its mirror image, the one that is zero on more rows is easier to read.
        self.ease *= 1 - np.concatenate([*map(_shares, columns)]) / 1000
        level = sparse.block_diag([sparse.csr_array(own.level) for own in columns], "csr")
        rise = sparse.block_diag([sparse.csr_array(own.rise) for own in columns], "csr")
        # A shape's sums over rows, and its square's, follow from each bin's sums of powers.
        self.linear = sparse.hstack([level, rise], "csr")
        self.square = sparse.hstack([level * level, 2 * level * rise, rise * rise], "csr")
        powers = [sparse.vstack([_binned(own, power) for own in columns]) for power in range(3)]
        self.first, self.second = sparse.vstack(powers[:2], "csr"), sparse.vstack(powers, "csr")

    def _relevance(self, column: Column) -> float:
        """How far the target's mean, and its spread, differ between the column's bins."""
        sizes = np.bincount(column.codes, self.root**2).clip(1e-300)
        spread = np.abs(self.target) - self.root * (self.root @ np.abs(self.target))
        sums = (np.bincount(column.codes, self.root * own) for own in (self.target, spread))
        return sum(float(own**2 @ (1 / sizes)) for own in sums) - len(sizes) / len(self.root)

    def search(self, most: int) -> list[list[Shape]]:
        """Up to `most` products, each explaining the most that the earlier ones leave."""
        parts: list[Product] = []
        for _ in range(3 * most):
            found = self._best(parts, parts) if len(parts) < most else None
            if found is not None and self._gain(parts, found) > LEAST_GAIN:
                parts = self._pruned([*parts, found])
            elif (swapped := self._pruned(self._swapped(self._merged(parts)))) == parts:
                break
            else:
                parts = swapped
        ordered: list[Product] = []
        while rest := [part for part in parts if part not in ordered]:
            ordered.append(max(rest, key=lambda part: self._gain(ordered, part)))
        return [self._shapes(part) for part in ordered]

    def _shapes(self, part: Product) -> list[Shape]:
        return [column.shape(place) for column, place in (self.shapes[k] for k in part)]

    def _values(self, part: Product) -> np.ndarray:
        factors = (column.values(place) for column, place in (self.shapes[k] for k in part))
        return np.prod([self.root, *factors], 0)

    def _fit(self, parts: Sequence[Product]) -> tuple[np.ndarray, np.ndarray]:
        """An orthonormal basis of the constant and the parts, and the residual."""
        basis = np.linalg.qr(np.stack([*map(self._values, [(), *parts])], 1))[0]
        return basis, self.target - basis @ (self.target @ basis)

    def _gain(self, parts: Sequence[Product], part: Product) -> float:
        before, after = (self._fit(own)[1] for own in (parts, [*parts, part]))
        return self._ease(part) / PER_FACTOR * float(before @ before - after @ after)

    def _ease(self, part: Product) -> float:
        return PER_FACTOR ** len(part) * float(self.ease[list(part)].prod())

    def _pruned(self, parts: list[Product]) -> list[Product]:
        gains = [self._gain([own for own in parts if own != part], part) for part in parts]
        if min(gains, default=1) > LEAST_GAIN:
            return parts
        return self._pruned([part for k, part in enumerate(parts) if k != np.argmin(gains)])

    def _merged(self, parts: list[Product]) -> list[Product]:
        """With two that share a column replaced by one, wherever that does about as well."""
        for pair in combinations(parts, 2):
            first, second = ({self.shapes[k][0].bins.source for k in part} for part in pair)
            others = [part for part in parts if part not in pair]
            if first & second and (found := self._best(others, pair)) is not None:
                before, after = (self._fit(own)[1] for own in (parts, [*others, found]))
                if after @ after - before @ before < LEAST_GAIN / 4:
                    return self._merged([*others, found])
        return parts

    def _swapped(self, parts: list[Product]) -> list[Product]:
        """With each in turn replaced by a clearly better one."""
        parts = list(parts)
        for place in range(len(parts)):
            others = parts[:place] + parts[place + 1 :]
            found = self._best(others, parts[place : place + 1])
            least = self._gain(others, parts[place]) + LEAST_GAIN / 20
            if found is not None and self._gain(others, found) > least:
                parts[place] = found
        return parts

    def _best(self, parts: Sequence[Product], kin: Sequence[Product]) -> Product | None:
        """The best product to add: one shape, times one of `kin` or all but a factor of it."""
        shorter = (part[:k] + part[k + 1 :] for part in kin for k in range(len(part)))
        parents = [own for own in dict.fromkeys([(), *kin, *shorter]) if len(own) < MOST_FACTORS]
        basis, residual = self._fit(parts)
        values = np.stack([*map(self._values, parents)], 1)
        moments = values[:, :, None] * np.column_stack([residual, basis])[:, None]
        along = self.linear @ (self.first @ moments.reshape(len(values), -1))
        along = along.reshape(len(self.shapes), len(parents), -1)
        whole = self.square @ (self.second @ values**2)
        new = whole - (along[..., 1:] ** 2).sum(2)
        gain = along[..., 0] ** 2 / np.where(new > 1e-4 * whole + 1e-12, new, np.inf)
        gain *= np.outer(self.ease, [*map(self._ease, parents)])
        for flat in np.argsort(-gain.ravel(), kind="stable")[:TRIED]:
            place, parent = divmod(int(flat), len(parents))
            if gain[place, parent] > 0 and self._is_allowed(part := (*parents[parent], place)):
                return tuple(sorted(part))
        return None

    def _is_allowed(self, part: Product) -> bool:
        slopes = sum(place < len(own.slopes) for own, place in (self.shapes[k] for k in part))
        is_common = int(np.count_nonzero(self._values(part))) >= MIN_GROUP
        return slopes <= MOST_SLOPES and is_common and self.is_readable(self._shapes(part))


def _shares(column: Column) -> np.ndarray:
    """Of the rows on which each shape is not zero."""
    sizes = np.bincount(column.codes, minlength=column.bins.size) / len(column.codes)
    return ((column.level != 0) | (column.rise != 0)) @ sizes


def _binned(column: Column, power: int) -> sparse.csr_array:
    """Bins by rows."""
    places = column.codes, np.arange(len(column.codes))
    return sparse.csr_array((column.value**power, places), (column.bins.size, len(column.codes)))
