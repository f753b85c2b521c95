"""One table of estimates from those of several blocks, each a random sample of the rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from causal_ppl.inference.estimation.estimates import Estimates

COUNTS = ("n", "rows")
_JOINED = {"n": "sum", "rows": "sum", "ess": "sum", "pareto_k": "max", "supported": "all"}


def combined(blocks: Sequence[tuple[Estimates, int]]) -> Estimates:
    """Each block comes with its number of rows.

    Errors that the rows cannot show, such as extrapolation, are shared, so they do not average out.
    """
    tables = [table for table, _ in blocks]
    if len(tables) == 1:
        return tables[0]
    index = max(tables, key=lambda table: len(table.index)).index
    index = index.append([table.index for table in tables]).unique()
    place = np.concatenate([index.get_indexer(table.index) for table in tables])
    sizes = np.concatenate([_sizes(*block) for block in blocks])
    share = sizes / np.bincount(place, sizes)[place]

    def stacked(name: str) -> np.ndarray:
        return np.concatenate([getattr(table, name) for table in tables], -1)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(place, np.where(share > 0, values, 0.0))

    parts = np.zeros((len(index), len(tables[0].parts)))  # type: ignore[arg-type]
    np.add.at(parts, place, np.nan_to_num(share * stacked("parts")).T)
    unseen, shared = total(share * stacked("unseen")), np.square(parts).sum(1)
    df = np.minimum(total(stacked("df")), (parts != 0).sum(1).clip(2) - 1)
    extra = {}
    for name in tables[0].extra:
        values = pd.Series(np.concatenate([table.extra[name] for table in tables]))
        if name in _JOINED:
            extra[name] = values.groupby(place).agg(_JOINED[name]).to_numpy()
        elif name.endswith("_sd"):
            extra[name] = total((share * values) ** 2) ** 0.5
        else:
            extra[name] = total(share * values)
    low, high = (np.concatenate([t.bounds[k] for t in tables]) for k in (0, 1))
    bounds = tuple(
        pd.Series(own).groupby(place).agg(end).to_numpy()
        for own, end in ((low, "min"), (high, "max"))
    )
    found = Estimates(index, total(share * stacked("estimate")), np.sqrt(shared + unseen**2), df)
    return replace(found, bounds=bounds, positive=tables[0].positive, extra=extra, parts=parts.T)


def _sizes(table: Estimates, rows: int) -> np.ndarray:
    counts = (table.extra[name] for name in COUNTS if name in table.extra)
    return next(counts, np.full(len(table.index), rows)).astype(float)
