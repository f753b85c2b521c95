"""What a plan must keep to: a share, budgets, stock, and quotas by group."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from causal_ppl.frames.restrictions import Quota
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.models.objective import Goal


@dataclass(frozen=True)
class Limits:
    """Budgets are weights on the quantities, with amounts.

    Wherever limits are numbered, budgets come first, then any share, the stock, and the quotas.
    """

    share: float | None
    weights: Tensor
    amounts: Tensor
    stock: Quota = field(default_factory=Quota)
    quotas: tuple[Quota, ...] = ()

    @classmethod
    def of(cls, decision: DecisionRule, share: Any, budget: Any, *counts: Any) -> Limits:
        if share is not None and not (isinstance(share, Real) and 0 < float(share) <= 1):
            raise ValueError(f"`share` must lie in (0, 1], such as 0.2, not {share!r}.")
        share = None if share is None else float(share)
        limits = cls(share, *decision.goal.limits(budget), *counts)
        if decision.value_model.treats_everyone:
            if share is not None or limits.quotas:
                name = "share" if share is not None else limits.quotas[0].setting
                raise ValueError(
                    f"`{name}` needs an untreated baseline, and this log has none. Use `budget`, "
                    "or refit with control=<dose>."
                )
        elif not (decision.goal.objective.is_linear or share or len(limits.amounts)):
            raise ValueError(
                f"The objective {decision.goal.objective!r} is not a sum over subjects, and is "
                "best on a handful of them. Give a `share` or a `budget`."
            )
        return limits

    @classmethod
    def unlimited(cls, decision: DecisionRule) -> Limits:
        return cls(None, *decision.goal.limits(None))

    @property
    def has_counts(self) -> bool:
        return bool(self.stock.labels or self.quotas)

    @property
    def has_minimums(self) -> bool:
        return any(quota.sign < 0 for quota in self.quotas)

    @property
    def binds(self) -> bool:
        return self.share is not None or len(self.amounts) > 0 or self.has_counts

    def scaled(self, factor: float) -> Limits:
        stock, *quotas = (quota.scaled(factor) for quota in (self.stock, *self.quotas))
        return Limits(self.share, self.weights, self.amounts * factor, stock, tuple(quotas))

    def room(self, rows: float) -> np.ndarray:
        """Of every limit, for this many subjects. A minimum's is negative."""
        share = [] if self.share is None else [self.share * rows]
        counts = (quota.sign * np.array(quota.rows) for quota in (self.stock, *self.quotas))
        return np.concatenate([self.amounts.numpy(), share, *counts])

    def parted[T: (np.ndarray, Tensor)](self, vector: T) -> list[T]:
        """A number for each limit, as those of the budgets, the share, the stock and each quota."""
        sizes: list[int] = [len(self.amounts), self.share is not None]
        ends = np.cumsum([0, *sizes, *(len(quota.labels) for quota in (self.stock, *self.quotas))])
        return [vector[start:stop] for start, stop in pairwise(ends)]

    def with_room(self, room: np.ndarray, rows: float) -> Limits:
        amounts, share, *counts = self.parted(room)
        pairs = zip((self.stock, *self.quotas), counts, strict=True)
        stock, *quotas = (replace(q, rows=tuple((q.sign * own).tolist())) for q, own in pairs)
        fraction = min(float(share[0]) / rows, 1.0) if len(share) else None
        return Limits(fraction, self.weights, self.amounts.new_tensor(amounts), stock, (*quotas,))

    def names(self, goal: Goal) -> list[tuple[str, Any]]:
        """Each limit's setting, and what it is on."""
        named = goal.quantities.items()
        budgets = [next(name for name, own in named if own.equal(row)) for row in self.weights]
        return [
            *(("budget", name) for name in budgets),
            *[("share", "")] * (self.share is not None),
            *(("capacity", label) for label in self.stock.labels),
            *((q.setting, f"{q.source} = {label}") for q in self.quotas for label in q.labels),
        ]

    def described(self, goal: Goal) -> list[str]:
        forms = {
            "budget": "a budget of {1:,.10g} on {0}",
            "share": "a share of {1:g}",
            "capacity": "a capacity of {1:,.0f} for {0}",
            "at_most": "at most {1:,.0f} rows with {0}",
            "at_least": "at least {1:,.0f} rows with {0}",
        }
        pairs = zip(self.names(goal), np.abs(self.room(1)), strict=True)
        return [forms[setting].format(name, amount) for (setting, name), amount in pairs]
