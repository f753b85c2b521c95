"""Recognising fitted rows, so that they are never passed off as held out."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.log import Log

SKETCH_SIZE = 4_096


def row_hashes(log: Log) -> np.ndarray:
    """A 64-bit hash of each row's covariates, action and outcomes."""
    hashes = np.zeros(len(log), dtype=np.uint64)
    for column in (*log.x.T, log.option, log.dose, *log.y.T):
        # Single precision, so that a round trip through a text file keeps the hash.
        values = (column.float() + 0.0).cpu().numpy()
        hashes = pd.util.hash_array(hashes * np.uint64(31) + values.view(np.uint32))
    return hashes


@dataclass(frozen=True)
class Fingerprint:
    """A sketch of the fitted rows from which no row can be read back.

    New rows can equal fitted ones by chance where all columns are discrete. So the sketch holds
    only rows that were unique, and matches count only beyond the rate that chance predicts.
    """

    unique: Tensor  # the smallest hashes of unique rows, cut to 40 bits
    chance: float  # that a new row matches one of them (Good-Turing)
    total: int  # sum of all hashes, which identifies the whole set

    @classmethod
    def of(cls, hashes: np.ndarray) -> "Fingerprint":
        values, counts = np.unique(hashes, return_counts=True)
        unique = values[counts == 1]
        kept = unique[:SKETCH_SIZE]
        chance = 2 * (counts == 2).sum() / len(hashes) * len(kept) / max(len(unique), 1)
        return cls(torch.from_numpy(_cut(kept)), float(chance), int(hashes.sum()))

    def recognises(self, hashes: np.ndarray) -> bool:
        """Whether the rows include fitted ones."""
        matches = np.isin(_cut(hashes), self.unique.numpy()).sum()
        expected = self.chance * len(hashes)
        return int(hashes.sum()) == self.total or matches > 1.3 * expected + 5 * expected**0.5


def _cut(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(24)).astype(np.int64)


def match_rows(hashes: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """The position of each row among the fitted rows, or -1. Copies pair off in order."""
    order = np.argsort(fitted, kind="stable")
    first, last = (np.searchsorted(fitted[order], hashes, side) for side in ("left", "right"))
    copy = pd.Series(hashes).groupby(hashes).cumcount().to_numpy()
    place = first + copy % np.maximum(last - first, 1)
    return np.where(last > first, order[place.clip(max=len(order) - 1)], -1)
