"""What a fitted CTPM's plans are worth, on rows that it never saw."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.frames import plans
from causal_ppl.frames.groups import read_groups
from causal_ppl.frames.log import Log
from causal_ppl.frames.rows import Rows
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.fitted import FittedPolicy
from causal_ppl.inference.policy import curves as policy_curves
from causal_ppl.inference.policy.allocation.allocator import Allocator, flag_unsound
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.evaluation import BUILT_IN_POLICIES, Evaluator
from causal_ppl.inference.policy.plans import Plan, StochasticPlan
from causal_ppl.inference.policy.trained_policy import TrainedPolicy
from causal_ppl.queries import out_of_core
from causal_ppl.queries.decisions import decision_of
from causal_ppl.queries.requests import Campaign, PolicyAnalysis, Request

SCORE_SHARE = 0.2


@dataclass(frozen=True)
class Trial:
    """Held-out rows, the policy that did not see them, and their scores."""

    rows: Rows
    log: Log  # with any groups, and what each row may get
    policy: TrainedPolicy
    allocator: Allocator  # with the limits prorated
    evaluator: Evaluator

    @classmethod
    def of(cls, analysis: PolicyAnalysis, data: Any, campaign: Campaign | None = None) -> Trial:
        is_free = data is None and (campaign is None or campaign.is_unlimited)
        kept = analysis.kept if is_free else {}
        if "trial" not in kept:
            whole = analysis.rows(data)
            kept["trial"] = cls.on(analysis, whole, *analysis.held_out(whole)[0], campaign)
        return kept["trial"]

    @classmethod
    def on(
        cls,
        analysis: PolicyAnalysis,
        whole: Rows,
        rows: Rows,
        fitted: FittedPolicy,
        campaign: Campaign | None,
        nuisance: Nuisance | None = None,
    ) -> Trial:
        """For some `rows` of the `whole`, which the `fitted` model has not seen."""
        policy, campaign = fitted.policy, campaign or Campaign.unlimited(analysis)
        log = campaign.logged(rows)
        allocator = campaign.prorated(policy, log, whole)
        nuisance = nuisance or analysis.unseen_by(fitted, rows.log)
        evaluator = Evaluator(nuisance, policy.decision, policy.action_set.charges)
        return cls(rows, log, policy, allocator, evaluator)

    @cached_property
    def plan(self) -> Plan:
        return self.allocator.plan(self.policy.subjects(self.log))[0]

    def chances(self, plan: Plan) -> StochasticPlan:
        return StochasticPlan.before_the_lot(plan, self.policy.subjects(self.log))


def needed_share(analysis: PolicyAnalysis, share: Any = None, budget: Any = None) -> float | None:
    """The share for a summary: the caller's, or a default if the objective needs a limit."""
    decision = decision_of(analysis)
    is_free = decision.goal.objective.is_linear or decision.value_model.treats_everyone
    return share if share is not None or budget or is_free else SCORE_SHARE


def evaluate(
    analysis: PolicyAnalysis,
    data: Any = None,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    capacity: Mapping[Any, int] | None = None,
    eligible: Any = None,
    at_most: Mapping[Hashable, Mapping[Any, int]] | None = None,
    at_least: Mapping[Hashable, Mapping[Any, int]] | None = None,
    by: Any = None,
    compare: Mapping[str, pd.DataFrame] | None = None,
    propensity: Any = None,
    candidate_propensity: Any = None,
    dose_propensity: Any = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """The value per subject of `recommend`'s plan, beside simple policies, on held-out rows.

    Args:
        data: New logged rows. By default, the policy from the training split is evaluated on the
            third of the fitted rows that it did not see, with the limits prorated.
        share: As for `recommend`.
        budget: As for `recommend`.
        capacity: As for `recommend`.
        eligible: As for `recommend`, on the index of `data` or of the fitted table.
        at_most: As for `recommend`.
        at_least: As for `recommend`.
        by: A column or a Series of groups. Values are then per subject of each group, under the
            one plan for all, and the index gets a third level.
        compare: Plans of your own by name, as frames like `recommend`'s on the data's index.
        propensity: The chance of treatment under which `data` was logged, in any form that the
            estimator's own setting takes. By default, that setting.
        candidate_propensity: The same for the logged candidate.
        dose_propensity: The same for the logged dose.
        prob: The interval's mass.

    Returns:
        Estimates indexed by (`policy`, `quantity`), with the weights' effective sample size `ess`
        and `pareto_k`. Where `supported` is false the interval is unbounded.
    """
    analysis = logged_under(analysis, data, propensity, candidate_propensity, dose_propensity)
    request = Request(share, budget, capacity, eligible, at_most, at_least)
    return plan_values(analysis, data, request, compare, by).table(prob)


def logged_under(analysis: PolicyAnalysis, data: Any, *chances: Any) -> PolicyAnalysis:
    """For rows with these chances of the arm, the candidate and the dose."""
    roles = analysis.schema.roles
    needs = {
        "propensity": ("treatment", roles.treatment),
        "candidate_propensity": (
            "candidate",
            roles.treatment if roles.candidate is None else roles.candidate,
        ),
        "dose_propensity": ("dose", roles.dose),
    }
    for (name, (role, column)), value in zip(needs.items(), chances, strict=True):
        if value is not None and (data is None or column is None):
            raise ValueError(f"`{name}` needs `data`, and a model that was fitted with `{role}`.")
        if value is not None:
            analysis = analysis.logged_under(**{name: value})
    return analysis


def plan_values(
    analysis: PolicyAnalysis, data: Any, request: Request, compare: Any = None, by: Any = None
) -> Estimates:
    request.campaign(analysis)  # refuses faulty limits, before any stored result is looked for
    if taken := [name for name in compare or {} if name in BUILT_IN_POLICIES]:
        raise ValueError(
            f"The plan name {taken[0]!r} is used by `evaluate` itself. Choose another."
        )

    data = out_of_core.source(analysis, data)
    if out_of_core.is_in_blocks(analysis, data) and (compare or request.eligible is not None):
        raise ValueError("`compare` and `eligible` need rows in memory. Pass a sample as `data`.")

    def compute() -> Estimates:
        question = partial(_plan_values, request, compare, by)
        quotas = [*(request.at_most or ()), *(request.at_least or ())]
        return out_of_core.answer(analysis, data, question, by, quotas)

    key = None if compare or by is not None else request.key
    return analysis.summary(data, key and ("evaluate", *key), compute)


def _plan_values(
    request: Request, compare: Any, by: Any, analysis: PolicyAnalysis, data: Any
) -> Estimates:
    trial = Trial.of(analysis, data, request.campaign(analysis))
    log, decision, actions = trial.log, trial.policy.decision, analysis.schema.actions
    theirs = {
        name: StochasticPlan(
            *(t.to(analysis.device) for t in plans.read_plan(name, plan, trial.rows, actions))
        )
        for name, plan in (compare or {}).items()
    }
    plan, own = trial.plan, trial.allocator
    flag_unsound(decision, plan, log.weight)
    everyone = (plan if own.ledger.is_ranking else trial.policy.plan(log)).for_everyone
    # Rivals draw on the same subjects, or the log could not value them after a targeted campaign.
    is_open = everyone.treat[:, None]
    pool = replace(log, eligible=is_open if log.eligible is None else is_open & log.eligible)
    ours = [
        trial.chances(plan),
        StochasticPlan.of(everyone),
        trial.policy.constants.best(decision, own.action_set, own.limits, pool),
        StochasticPlan.shuffled(plan, pool, np.random.default_rng(analysis.fitted.seed)),
    ]
    named = dict(zip(BUILT_IN_POLICIES, ours, strict=True)) | theirs
    if by is None:
        return trial.evaluator.table(named)
    codes, labels = read_groups(trial.rows, by, analysis.schema.roles)
    return trial.evaluator.by_group(named, torch.from_numpy(codes).to(log.option), labels)


def curves(
    analysis: PolicyAnalysis, data: Any = None, *, prob: float = 0.95
) -> policy_curves.Curves:
    """The objective and each outcome as the treated share grows, on held-out rows."""
    Limits.of(decision_of(analysis), 1.0, None)  # refuses a log with no untreated baseline

    def compute() -> tuple[Estimates, Estimates, object, object]:
        trial = Trial.of(analysis, data)
        return policy_curves.curves(trial.evaluator, trial.plan)

    table, areas, reward, cost = analysis.summary(data, ("curves",), compute)
    return policy_curves.Curves(table.table(prob), areas.table(prob), reward, cost)


def score(analysis: PolicyAnalysis, data: Any, y: None = None) -> float:
    """The plan's objective on held-out rows, negated if it is minimised.

    The doubly robust scores come from default models cross-fitted on these rows alone. An
    objective that needs a limit is scored at a share of 0.2.
    """
    whole, campaign = analysis.rows(data), Request(needed_share(analysis)).campaign(analysis)
    rows, fitted = analysis.held_out(whole)[0]
    trial = Trial.on(analysis, whole, rows, fitted, campaign, analysis.reference(rows.log))
    effects = trial.evaluator.value(trial.chances(trial.plan)).effects
    return trial.policy.decision.goal.sign * trial.evaluator.objective(effects).value
