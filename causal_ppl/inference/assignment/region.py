"""Where the fitted subjects lay, in combinations of columns."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.anonymity import between, outer_bounds
from causal_ppl.frames.covariates import RANGE_MARGIN
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.search.column_selection import predictors
from causal_ppl.runtime import chunks

JUDGED_ROWS, BINS = 100_000, 6
NARROW = 0.1  # the variance of a blend of standardised columns, below which they move together
# An empty pair of bins is a gap if independent columns would have put this many rows there.
EXPECTED_ROWS = 20


@dataclass(frozen=True)
class Region:
    """Two tests on the columns that matter most. Each alone may be ordinary, and a row still fail.

    Blends of columns that hardly varied must stay in range, and no pair may fall in a gap.
    """

    columns: tuple[int, ...]
    blends: Tensor  # (columns, blends)
    low: Tensor
    high: Tensor
    edges: Tensor  # (columns, BINS - 1)
    gaps: Tensor  # (columns * BINS, columns * BINS)

    @classmethod
    def learn(cls, x: Tensor, fit: Fit) -> Region | None:
        columns = tuple(predictors(fit, x.shape[1]))
        if not columns:
            return None
        x = x[:JUDGED_ROWS, list(columns)].double().cpu()
        scale = x.std(0).clamp(min=1e-6)
        variances, blends = torch.linalg.eigh(torch.atleast_2d((x / scale).T.cov()))
        # With few rows for the columns, some blends are narrow by chance.
        blends = (blends / scale[:, None])[:, (variances < NARROW) & (len(x) > 20 * len(columns))]
        ends = torch.tensor([outer_bounds(np.sort(v)) for v in (x @ blends).T.numpy()]).reshape(
            -1, 2
        )
        margin = RANGE_MARGIN * (ends[:, 1] - ends[:, 0]) + 1e-3
        edges = torch.tensor(np.array([_edges(values) for values in x.T.numpy()]))
        member = _membership(x, edges)
        counts = member.T @ member
        expected = counts.diagonal().outer(counts.diagonal()) / len(x)
        gaps = (counts == 0) & (expected > EXPECTED_ROWS)
        return cls(columns, blends, ends[:, 0] - margin, ends[:, 1] + margin, edges, gaps)

    def holds(self, x: Tensor) -> Tensor:
        def of_chunk(part: Tensor) -> Tensor:
            part = part[:, list(self.columns)].double().cpu()
            blended, member = part @ self.blends, _membership(part, self.edges)
            in_gap = ((member @ self.gaps.float()) * member).any(1)
            return ((blended >= self.low) & (blended <= self.high)).all(1) & ~in_gap

        parts = [of_chunk(x[rows]) for rows in chunks(len(x), 2 * len(self.gaps))]
        return torch.cat(parts).to(x.device)


def _edges(values: np.ndarray) -> np.ndarray:
    """Between the distinct values nearest to even quantiles."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) == 1:
        return np.full(BINS - 1, np.inf)
    below = counts.cumsum().searchsorted(np.arange(1, BINS) / BINS * len(values))
    below = below.clip(max=len(levels) - 2)
    return between(levels[below], levels[below + 1])


def _membership(x: Tensor, edges: Tensor) -> Tensor:
    """A flag for each bin of each column."""
    bins = (x[..., None] > edges).sum(-1)
    return torch.nn.functional.one_hot(bins, BINS).flatten(1).float()
