"""Turning the limits that a caller asks for into an allocation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from torch import Tensor

from causal_ppl.frames import plans
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.log import Log
from causal_ppl.frames.restrictions import Restrictions, read_quotas, read_stock
from causal_ppl.frames.rows import Rows
from causal_ppl.frames.table import as_table
from causal_ppl.frames.treatments import read_doses
from causal_ppl.inference.fitted import FittedPolicy
from causal_ppl.inference.policy.action_values import ActionSet
from causal_ppl.inference.policy.allocation.allocator import Allocator
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.plans import Plan
from causal_ppl.inference.policy.trained_policy import TrainedPolicy
from causal_ppl.models.objective import Goal
from causal_ppl.queries.analysis import Analysis
from causal_ppl.reporting.recommendations import PlanTables

PolicyAnalysis = Analysis[FittedPolicy]


@dataclass(frozen=True)
class Request:
    """The arguments of `recommend`, as they were given."""

    share: Any = None
    budget: Any = None
    capacity: Any = None
    eligible: Any = None
    at_most: Any = None
    at_least: Any = None
    candidates: Any = None
    doses: Any = None

    @property
    def key(self) -> tuple | None:
        """What a result is stored under, unless it rests on more than a share and budgets."""
        further = self.capacity, self.eligible, self.at_most, self.at_least
        if any(part is not None for part in further):
            return None
        return self.share, tuple((self.budget or {}).items())

    def campaign(self, analysis: PolicyAnalysis) -> Campaign:
        analysis, decision = analysis.without_rows(), analysis.fitted.policy.decision
        known, (offered, action_set) = analysis.schema.actions, self.offered(analysis)
        stock, places = read_stock(self.capacity, known, offered)
        quotas = read_quotas(analysis.schema.roles, at_most=self.at_most, at_least=self.at_least)
        quotas = tuple(quota for quota in quotas if quota.labels)
        _refuse_labels(self.budget, known, decision.goal)
        limits = Limits.of(decision, self.share, self.budget, stock, quotas)
        action_set = replace(action_set, stock=places)
        restrictions = Restrictions(known, offered, quotas, self.eligible)
        return Campaign(analysis, Allocator(decision, action_set, limits), restrictions)

    def offered(self, analysis: PolicyAnalysis) -> tuple[Actions, ActionSet]:
        actions, usual = analysis.schema.actions, analysis.fitted.policy.action_set
        if self.doses is not None:
            if actions.doses is None:
                raise ValueError("`doses` needs a model that was fitted with `dose`.")
            given = read_doses(self.doses, actions.doses.feature.source)
            usual = replace(usual, doses=actions.doses.encode(given), contenders=None)
        if self.candidates is None:
            return actions, usual
        offered, same = actions.restricted(self.candidates)
        charges = plans.option_charges(analysis.schema.roles.costs, offered)
        shares = analysis.fitted.models.logging.option.shares
        return offered, ActionSet.of(
            offered.options, same, actions.options, shares, charges, usual.doses
        )


@dataclass(frozen=True)
class Campaign:
    """A policy with what is on offer, and the limits. It holds no fitted row."""

    analysis: PolicyAnalysis
    allocator: Allocator
    restrictions: Restrictions

    @classmethod
    def unlimited(cls, analysis: PolicyAnalysis) -> Campaign:
        actions = analysis.schema.actions
        return cls(analysis, analysis.fitted.policy.allocator(), Restrictions(actions, actions))

    @property
    def is_unlimited(self) -> bool:
        return not self.allocator.limits.binds and self.restrictions.eligible is None

    def with_eligible(self, eligible: Any) -> Campaign:
        return replace(self, restrictions=replace(self.restrictions, eligible=eligible))

    @property
    def tables(self) -> PlanTables:
        own = self.allocator
        return PlanTables(self.restrictions.offered, own.action_set, own.decision.goal)

    def table(self, index: pd.Index, plan: Plan, gradient: Tensor) -> pd.DataFrame:
        return self.tables.of(index, plan, gradient)

    def prorated(self, policy: TrainedPolicy, part: Log, whole: Rows) -> Allocator:
        """For a policy on some `logged` rows of the whole. Each quota goes by its own group."""
        asked, distinct = self.allocator, len(whole.log) / whole.offered
        limits = asked.limits.scaled(len(part) / whole.offered)
        if part.groups is not None and (every := self.logged(whole).groups) is not None:
            self.restrictions.require_groups(every)
            quotas = (
                own.scaled(distinct * own.sizes(part.groups[:, k]) / own.sizes(every[:, k]))
                for k, own in enumerate(asked.limits.quotas)
            )
            limits = replace(limits, quotas=tuple(quotas))
        action_set = replace(policy.action_set, stock=asked.action_set.stock)
        return Allocator(policy.decision, action_set, limits)

    def read(self, data: Any, counted: bool = False) -> tuple[pd.Index, Log]:
        """Subjects. Those that are `counted`, or are under a limit, have weights and labels."""
        analysis, table = self.analysis, as_table(data)
        index, log = analysis.schema.read_subjects(table, counted or self.allocator.limits.binds)
        in_range = log.in_range & analysis.in_region(log.x)  # type: ignore[operator]
        log = self.restrictions.added(replace(log, in_range=in_range), table, index)
        self._refuse_stranded(log)
        return index, log.to(analysis.device)

    def logged(self, rows: Rows) -> Log:
        """Logged rows, with their groups and what they may get."""
        if not self.restrictions.quotas and self.restrictions.eligible is None:
            return rows.log
        log = self.restrictions.added(rows.log, rows.table, rows.index, rows.source)
        self._refuse_stranded(log)
        return log

    def _refuse_stranded(self, log: Log) -> None:
        everyone = self.allocator.decision.value_model.treats_everyone
        if everyone and log.eligible is not None and (count := int((~log.eligible.any(1)).sum())):
            raise ValueError(
                f"`eligible` leaves {count:,} rows nothing, and the log has no untreated "
                "baseline. Leave those rows out."
            )


def require_present_format(analysis: PolicyAnalysis, done: str) -> None:
    """The first format's factors read the prices in a way that these cannot follow."""
    if type(analysis.fitted.policy.decision) is not DecisionRule:
        raise ValueError(f"A policy that version 0.1.0 saved cannot be {done}. Fit it again.")


def _refuse_labels(budget: Any, actions: Actions, goal: Goal) -> None:
    """A budget on an arm or a candidate is a natural mistake, which `outcomes=` cannot mend."""
    for name in budget if isinstance(budget, Mapping) else ():
        if name is not None and name in actions.labels and name not in goal.quantities:
            raise ValueError(
                f"The budget names {name!r}, which is an arm or a candidate, not a cost. To limit "
                f"how many get it, pass capacity={{{name!r}: rows}}. Budgets are for "
                f"{list(goal.quantities)}."
            )
