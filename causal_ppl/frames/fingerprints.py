"""Recognising fitted rows, so that they are never passed off as held out."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from causal_ppl.frames.ordering import occurrence

BYTES_PER_ROW = 2
MAX_BYTES = 2**23
FALSE_ALARMS = 1e-6


@dataclass(frozen=True)
class Fingerprint:
    """Tells a set of fitted rows from a set of new ones, without holding any row.

    Each row sets one bit, which one in sixteen of all other possible rows would set too. With
    longer hashes, trying every plausible row would read the table back.

    New rows can equal fitted ones by chance where all columns are discrete. So only rows that were
    unique count, and only beyond the rate that chance predicts.
    """

    bits: Tensor
    chance: float  # an upper estimate that a new row equals a unique fitted one (Good-Turing)
    total: int  # sum of all hashes, which identifies the whole set
    exact: np.ndarray | None = None  # never saved

    @classmethod
    def of(cls, hashes: np.ndarray, total: int) -> Fingerprint:
        values, counts = np.unique(hashes, return_counts=True)
        unique, pairs = values[counts == 1], int((counts == 2).sum())
        bits = np.zeros(8 * int(np.clip(BYTES_PER_ROW * len(unique), 64, MAX_BYTES)), dtype=bool)
        bits[unique % np.uint64(len(bits))] = True
        chance = 2 * (pairs + 2 * pairs**0.5 + 1) / len(hashes)
        return cls(torch.from_numpy(np.packbits(bits)), chance, total, unique)

    def recognises(self, hashes: np.ndarray, total: int) -> bool:
        """Whether the rows include more fitted ones than chance explains."""
        if total == self.total:
            return True
        values = pd.unique(hashes)
        rate = self.chance * len(hashes) / len(values)
        if self.exact is None:
            bits = np.unpackbits(self.bits.numpy())
            matches, rate = bits[values % np.uint64(len(bits))].sum(), rate + bits.mean()
        else:
            matches = np.isin(values, self.exact, assume_unique=True).sum()
        return bool(special.bdtrc(int(matches) - 1, len(values), min(rate, 1.0)) < FALSE_ALARMS)


def match_rows(hashes: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """The position of each row among the fitted rows, or -1. Copies pair off in order."""
    order = np.argsort(fitted, kind="stable")
    first, last = (np.searchsorted(fitted[order], hashes, side) for side in ("left", "right"))
    place = first + occurrence(hashes) % np.maximum(last - first, 1)
    return np.where(last > first, order[place.clip(max=len(order) - 1)], -1)
