"""Which pairs of columns hide a difference that neither shows: dates, and near copies."""

from collections.abc import Hashable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from causal_ppl.frames import columns
from causal_ppl.frames.features import quoted

# Above this correlation, what separates two columns is under a tenth of their variance.
COLLINEAR = 0.95
MOST_GAPS, JUDGED_ROWS = 20, 20_000


class Gap(NamedTuple):
    """`left - slope * right`. Between dates the slope is one, and the gap is in days."""

    left: Hashable
    right: Hashable
    slope: float
    kinds: tuple[columns.Kind, columns.Kind]

    def read(self, frame: pd.DataFrame) -> pd.Series:
        left, right = (
            columns.read_numbers(frame[name], kind)
            for name, kind in zip(self[:2], self.kinds, strict=True)
        )
        times = "" if abs(self.slope) == 1 else f"{abs(self.slope):g} * "
        sign = "-" if self.slope > 0 else "+"
        name = f"({quoted(self.left)} {sign} {times}{quoted(self.right)})"
        return pd.Series(left - self.slope * right, name=name)


def find_gaps(frame: pd.DataFrame, kinds: Mapping[Hashable, columns.Kind]) -> list[Gap]:
    """Pairs of dates, then each number with the earlier one that it follows most closely."""
    dates = [name for name, kind in kinds.items() if kind == "date"]
    gaps = [Gap(late, early, 1.0, ("date", "date")) for early, late in combinations(dates, 2)]
    names = [name for name, kind in kinds.items() if kind != "date"]
    if len(names) < 2:
        return gaps[:MOST_GAPS]
    # Evenly spaced in the first column's order, so that the table's own order cannot matter.
    order = columns.read_numbers(frame[names[0]], kinds[names[0]]).argsort(kind="stable")
    rows = order[:: -(-len(frame) // JUDGED_ROWS)]
    values = np.stack([columns.read_numbers(frame[n].iloc[rows], kinds[n]) for n in names])
    values = np.nan_to_num(values - np.nanmean(values, 1, keepdims=True))
    sizes = np.abs(values).max(1).clip(1e-300)
    products = (values / sizes[:, None]) @ (values / sizes[:, None]).T
    spreads = np.sqrt(products.diagonal()).clip(1e-300)
    closeness = np.abs(np.tril(products / np.outer(spreads, spreads), -1))
    for left in np.argsort(-closeness.max(1), kind="stable"):
        right = closeness[left].argmax()
        if COLLINEAR < closeness[left, right] < 1 - 1e-9:
            slope = products[left, right] / products[right, right] * sizes[left] / sizes[right]
            rest = np.sqrt(1 - closeness[left, right] ** 2)
            pair = names[left], names[right]
            gaps.append(Gap(*pair, _rounded(slope, rest), (kinds[pair[0]], kinds[pair[1]])))
    return gaps[:MOST_GAPS]


def _rounded(slope: float, rest: float) -> float:
    """With the fewest digits that leave the gap about as small as it can be."""
    shorter = (float(f"{slope:.{digits}g}") for digits in range(1, 17))
    return next(value for value in shorter if abs(value / slope - 1) < rest / 4)
