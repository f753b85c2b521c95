"""Which pairs of columns hide a difference that neither shows: dates, and near copies."""

from collections.abc import Hashable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns
from causal_ppl.frames.features import quoted
from causal_ppl.runtime import chunks

# Above this correlation, what separates two columns is under a tenth of their variance.
COLLINEAR = 0.95
MOST_GAPS, LEAST_ROWS = 20, 30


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


class Measure(NamedTuple):
    """A column of numbers or dates, and where it is among the encoded ones."""

    kind: columns.Kind
    scale: float
    place: int
    missing: int | None  # the place of its flag


def find_gaps(x: Tensor, measures: Mapping[Hashable, Measure]) -> list[Gap]:
    """Pairs of dates, then each number with the earlier one that it follows most closely."""
    dates = [name for name, own in measures.items() if own.kind == "date"]
    gaps = [Gap(late, early, 1.0, ("date", "date")) for early, late in combinations(dates, 2)]
    names = [name for name in measures if name not in dates]
    if len(names) < 2:
        return gaps[:MOST_GAPS]
    numbers = [measures[name] for name in names]
    slopes = _slopes(x, numbers)
    closeness = np.sqrt(np.tril(slopes * slopes.T, -1))
    for left in np.argsort(-closeness.max(1), kind="stable"):
        right = closeness[left].argmax()
        if COLLINEAR < closeness[left, right] < 1 - 1e-9:
            slope = slopes[left, right] * numbers[left].scale / numbers[right].scale
            slope = _rounded(slope, np.sqrt(1 - closeness[left, right] ** 2))
            kinds = numbers[left].kind, numbers[right].kind
            gaps.append(Gap(names[left], names[right], slope, kinds))
    return gaps[:MOST_GAPS]


def _slopes(x: Tensor, numbers: list[Measure]) -> np.ndarray:
    """Of each column on each other, over the rows in which both are known."""
    sums = torch.zeros(4, len(numbers), len(numbers), dtype=torch.float64)
    for rows in chunks(len(x), x.shape[1]):
        values = x[rows, [own.place for own in numbers]].double()
        known = torch.ones_like(values)
        for column, own in enumerate(numbers):
            if own.missing is not None:
                known[:, column] = x[rows, own.missing] < 0
        values *= known
        pairs = (known, known), (known, values), (known, values**2), (values, values)
        sums += torch.stack([left.T @ right for left, right in pairs])
    count, total, squares, products = sums
    variance = squares - total**2 / count.clamp(min=1)
    slopes = (products - total * total.T / count.clamp(min=1)) / variance
    return slopes.where((count >= LEAST_ROWS) & (variance > 1e-6 * count), 0.0).numpy()


def _rounded(slope: float, rest: float) -> float:
    """With the fewest digits that leave the gap about as small as it can be."""
    shorter = (float(f"{slope:.{digits}g}") for digits in range(1, 17))
    return next(value for value in shorter if abs(value / slope - 1) < rest / 4)
