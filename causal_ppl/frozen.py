"""A policy at fixed shadow prices, which decides each row by itself."""

import itertools
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl import storage
from causal_ppl.frames.blocks import is_lazy
from causal_ppl.frames.ordering import occurrence
from causal_ppl.frames.restrictions import Restrictions
from causal_ppl.frames.single_rows import Unusual
from causal_ppl.inference.policy.allocation.allocator import Allocator
from causal_ppl.inference.policy.allocation.posted_prices import PostedPrices
from causal_ppl.queries import dask_frames
from causal_ppl.queries.analysis import Analysis
from causal_ppl.queries.live_rows import LiveRows
from causal_ppl.queries.requests import Campaign, PolicyAnalysis, Request, require_present_format
from causal_ppl.runtime import default_modes

_FIRST = pd.RangeIndex(1)


class FrozenPolicy:
    """What `CTPM.freeze` returns. On subjects like the old ones it uses each limit at their rate.

    It keeps no count: stop offering a candidate yourself when its stock is gone.
    """

    _tag = "FrozenPolicy"

    def __init__(self, campaign: Campaign, posted: PostedPrices, asks: bool) -> None:
        self._campaign, self._posted = campaign, posted
        self._asks = asks  # for who is eligible, which was given for the first rows alone
        self._unnamed = itertools.count(int(np.random.default_rng().integers(2**62)))

    def __reduce__(self) -> tuple:
        return type(self), (self._campaign, self._posted, self._asks)

    def __repr__(self) -> str:
        lines = [
            f"  {' '.join(map(str, name)).strip()}: {p:.4g}" for name, p in self.prices.items()
        ]
        goal = self._campaign.allocator.decision.goal
        return "\n".join([f"FrozenPolicy for {goal.objective!r}, at these shadow prices:", *lines])

    @property
    def prices(self) -> pd.Series:
        """What one more unit of each limit would add to the objective's total.

        It is indexed by `limit` and `on`. A unit of a share is one row, and a minimum's price is
        negative.
        """
        own, posted = self._campaign.allocator, self._posted
        prices = posted.prices.numpy() * float((posted.gradient * own.decision.units).norm())
        budgets, _, _, *quotas = own.limits.parted(prices)
        budgets /= own.ledger.sizes
        for quota, part in zip(own.limits.quotas, quotas, strict=True):
            part *= quota.sign
        index = pd.MultiIndex.from_tuples(
            own.limits.names(own.decision.goal), names=["limit", "on"]
        )
        return pd.Series(prices + 0.0, index, name="price")

    def recommend(self, rows: Any, *, eligible: Any = None) -> pd.DataFrame:
        """As `CTPM.recommend`, for a table or for one row as a dict.

        Where equal subjects were tied at the prices, the index settles which of them are treated.
        A dict, or one row under the default index, then gets a fresh draw.

        Args:
            rows: Subjects, with the columns of any quotas.
            eligible: As for `CTPM.recommend`. By default, the column that `freeze` was given.
        """
        if eligible is None and self._asks:
            raise ValueError(
                "These prices were fixed for some `eligible` rows. Say which of these are, or pass "
                "eligible=True. Freezing with a column's name saves this step."
            )
        is_mapping = isinstance(rows, Mapping | pd.Series)
        is_one = isinstance(rows, pd.DataFrame) and len(rows) == 1 and rows.columns.is_unique
        if eligible is None and (is_mapping or is_one) and self._live is not None:
            index, row = _FIRST, rows
            if is_one:
                values = rows.to_numpy(dtype=object)[0]
                index, row = rows.index, dict(zip(rows.columns.tolist(), values, strict=True))
            try:
                return self._live.decide(row, index.view(), self._labels(index))
            except Unusual:
                pass
        campaign = self._campaign if eligible is None else self._campaign.with_eligible(eligible)
        if is_lazy(rows):
            return dask_frames.map_campaign(rows, campaign, self._decided)
        return self._decided(campaign, pd.DataFrame([dict(rows)]) if is_mapping else rows)

    @default_modes()
    def _decided(self, campaign: Campaign, rows: Any) -> pd.DataFrame:
        index, subjects = campaign.read(rows)
        plan = self._posted.plan(campaign.allocator, subjects, self._labels(index))
        return campaign.table(index, plan, self._posted.gradient)

    def _labels(self, index: pd.Index) -> np.ndarray:
        if not self._posted.has_twins:
            return np.zeros(len(index), dtype=np.uint64)
        if index.equals(_FIRST):
            return np.array([next(self._unnamed)], dtype=np.uint64)
        labels = pd.util.hash_pandas_object(index, categorize=False).to_numpy()
        return labels if index.is_unique else labels + occurrence(labels).astype(np.uint64)

    @cached_property
    @default_modes()
    def _live(self) -> LiveRows | None:
        """One row is too little work for any device but the CPU."""
        is_cpu = torch.device(self._campaign.analysis.device).type == "cpu"
        return LiveRows(self._campaign, self._posted) if is_cpu else None

    @default_modes()
    def save(self, path: str | os.PathLike) -> None:
        """Write it to one file, which `causal_ppl.load` opens."""
        own, restrictions = self._campaign.allocator, self._campaign.restrictions
        parts = {
            "offered": restrictions.offered,
            "actions": own.action_set,
            "limits": own.limits,
            "eligible": restrictions.eligible,
            "asks_eligible": self._asks,
            "prices": self._posted,
        }
        fitted = replace(self._campaign.analysis.fitted, summaries={})
        storage.save(storage.SavedModel.of(self._tag, parts, fitted), path)

    @classmethod
    def _opened(cls, saved: storage.SavedModel) -> FrozenPolicy:
        analysis: Any = Analysis(saved.fitted)
        parts, known = saved.settings, saved.fitted.schema.actions
        allocator = Allocator(analysis.fitted.policy.decision, parts["actions"], parts["limits"])
        quotas = allocator.limits.quotas
        restrictions = Restrictions(known, parts["offered"], quotas, parts["eligible"])
        return cls(
            Campaign(analysis, allocator, restrictions), parts["prices"], parts["asks_eligible"]
        )


def freeze(
    analysis: PolicyAnalysis,
    data: Any,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    capacity: Mapping[Any, int] | None = None,
    eligible: Any = None,
    at_most: Mapping[Hashable, Mapping[Any, int]] | None = None,
    at_least: Mapping[Hashable, Mapping[Any, int]] | None = None,
    candidates: Any = None,
    doses: Sequence[float] | None = None,
) -> FrozenPolicy:
    """Fix the shadow prices that meet the limits on `data`, to decide later rows one at a time.

    The arguments are those of `recommend`. If `eligible` is a column's name, later rows must have
    that column; otherwise pass theirs with them.
    """
    require_present_format(analysis, "frozen")
    request = Request(share, budget, capacity, eligible, at_most, at_least, candidates, doses)
    campaign = request.campaign(analysis)
    subjects = campaign.read(data, counted=True)[1]
    if not subjects.weight.any():
        raise ValueError("`freeze` needs rows like those that it will decide, and `data` has none.")
    campaign.restrictions.require_groups(subjects.groups)
    posted = PostedPrices.of(campaign.allocator, subjects)
    kept = eligible if isinstance(eligible, str | int) and not isinstance(eligible, bool) else None
    return FrozenPolicy(campaign.with_eligible(kept), posted, kept is not eligible)
