"""Orders of rows that follow from their values, so that no result depends on a table's order."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from torch import Tensor


def ranks(columns: Iterable[Tensor | np.ndarray], rows: int) -> np.ndarray:
    """Each row's place among the distinct rows in sorted order. Units cannot change it."""
    rank, levels = np.zeros(rows, dtype=np.int64), 1
    for column in columns:
        values, codes = np.unique(np.asarray(column), return_inverse=True)
        rank, levels = rank * len(values) + codes, levels * len(values)
        if levels >= rows:
            values, rank = np.unique(rank, return_inverse=True)
            if (levels := len(values)) == rows:
                return rank
    return np.unique(rank, return_inverse=True)[1]


def occurrence(keys: np.ndarray) -> np.ndarray:
    """How many earlier rows have the same key."""
    return pd.Series(keys).groupby(keys, sort=False).cumcount().to_numpy()


def hashed(columns: Iterable[Tensor], rows: int) -> np.ndarray:
    """A 64-bit hash of each row."""
    hashes = np.zeros(rows, dtype=np.uint64)
    for column in columns:
        # Single precision, so that a round trip through a text file keeps the hash.
        values = (column.float() + 0.0).cpu().numpy()
        hashes = pd.util.hash_array(hashes * np.uint64(31) + values.view(np.uint32))
    return hashes


def lottery(profile: np.ndarray, label: np.ndarray) -> np.ndarray:
    """A random-looking order of subjects, from hashes of what is known of them.

    Labels only part subjects with the same profile, so other subjects need no particular index.
    """
    by_label = label.argsort(kind="stable")
    tickets = profile[by_label].view(np.uint64)
    tickets = tickets + occurrence(tickets).astype(np.uint64)
    return by_label[pd.util.hash_array(tickets).argsort()]
