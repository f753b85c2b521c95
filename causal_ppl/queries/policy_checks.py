"""Diagnostics, the ArviZ export and the report of a fitted CTPM."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.diagnostics import arviz_export
from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.frames.rows import Rows
from causal_ppl.inference.estimation.estimates import (
    Estimate,
    Estimates,
)
from causal_ppl.queries import checks, decisions
from causal_ppl.queries.decisions import (
    Trial,
    decision_of,
    needed_share,
)
from causal_ppl.queries.requests import PolicyAnalysis, Request
from causal_ppl.reporting import pages, recommendations
from causal_ppl.reporting.report import policy_report

if TYPE_CHECKING:
    from xarray import DataTree


def summarised(analysis: PolicyAnalysis, share: Any = None, budget: Any = None) -> Request:
    return Request(needed_share(analysis, share, budget), budget)


def subject_contrasts(analysis: PolicyAnalysis, data: Any) -> tuple[Rows, list[Contrast]]:
    """Held-out rows, and each one's gain from its learned action."""
    trial = Trial.of(analysis, data)
    gradient = trial.policy.decision.usual_gradient
    return trial.rows, [Contrast.planned(trial.evaluator, trial.plan().for_everyone, gradient)]


def heterogeneity(
    analysis: PolicyAnalysis,
    data: Any = None,
    *,
    covariates: Sequence[Hashable] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """Whether the gain from the learned action differs between subjects as predicted.

    The gain is `recommend`'s `score`, the ranking is the policy's, and the rows are those of
    `evaluate`. Arguments and result are as for `NESTER.heterogeneity`.
    """
    return checks.heterogeneity_table(
        analysis, data, covariates, prob, (), lambda: [subject_contrasts(analysis, data)[1]]
    )


def sensitivity(
    analysis: PolicyAnalysis,
    data: Any = None,
    *,
    benchmark: Any = None,
    cf_y: float = 0.03,
    cf_d: float = 0.03,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """How far a confounder that was not measured could move the learned plan's objective.

    `data`, `share` and `budget` are as for `evaluate`; an objective that needs a limit gets a
    share of 0.2 by default. The rest is as for `NESTER.sensitivity`.
    """
    request, decision = summarised(analysis, share, budget), decision_of(analysis)
    campaign = request.campaign(analysis)

    def bounded() -> list[tuple[Contrast, Estimate]]:
        trial = Trial.of(analysis, data, campaign)
        plan = trial.plan()
        value = trial.evaluator.value(trial.chances(plan))
        objective = trial.evaluator.objective(value.effects)
        gradient = decision.goal.gradient(torch.tensor([effect.value for effect in value.effects]))
        contrast = Contrast.planned(trial.evaluator, plan, gradient)
        return [(contrast, objective if value.supported else objective.unbounded())]

    key = request.key or ()
    return checks.sensitivity_table(analysis, data, benchmark, (cf_y, cf_d), prob, key, bounded)


def dose_shares(
    analysis: PolicyAnalysis, data: Any = None, share: Any = None, budget: Any = None
) -> pd.DataFrame:
    doses, request = decisions.doses_of(analysis), summarised(analysis, share, budget)
    limits = request.campaign(analysis).allocator.limits

    def compute() -> pd.DataFrame:
        rows = analysis.rows(data)
        plan = analysis.fitted.policy.plan(rows.log, limits.scaled(len(rows.log) / rows.offered))
        return recommendations.dose_shares(rows.log, plan, doses)

    return analysis.summary(data, ("dose_shares", *(request.key or ())), compute)


def dose_gains(analysis: PolicyAnalysis, data: Any = None) -> Estimates:
    def compute() -> Estimates:
        contrast = subject_contrasts(analysis, data)[1][0]
        return recommendations.dose_gains(contrast, decisions.doses_of(analysis))

    return analysis.summary(data, ("dose_gains",), compute)


def to_arviz(
    analysis: PolicyAnalysis,
    data: Any = None,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    draws: int = 1_000,
) -> "DataTree":
    """Bayesian-bootstrap draws of `evaluate`, as `value` by `policy` and `quantity`.

    A policy has no likelihood, so there is a posterior group only. A value with no finite
    interval has NaN draws. `data`, `share` and `budget` are as for `sensitivity`.
    """
    arviz_export.check_size(draws)
    value = decisions.plan_values(analysis, data, summarised(analysis, share, budget))
    export = arviz_export.Export(1, draws, np.random.default_rng(analysis.fitted.seed))
    export.add_estimates("value", value, "policy", "quantity")
    return export.tree(inference="bootstrap")


def report(
    analysis: PolicyAnalysis,
    data: Any = None,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    prob: float = 0.95,
) -> pages.Report:
    """The plan's value in sentences, then the evidence. It displays, and has `save(path)`.

    `data`, `share` and `budget` are as for `sensitivity`.
    """
    share, decision, doses = needed_share(analysis, share, budget), decision_of(analysis), None
    value = decisions.evaluate(analysis, data, share=share, budget=budget, prob=prob)
    if analysis.schema.actions.doses is not None:
        doses = dose_shares(analysis, data, share, budget), dose_gains(analysis, data).table(prob)
    limits = [f"a share of {share:g}"] if share is not None else []
    limits += [f"a budget of {amount:,.10g} on {name}" for name, amount in (budget or {}).items()]
    tests = heterogeneity, partial(sensitivity, share=share, budget=budget)
    return policy_report(
        value,
        None
        if decision.value_model.treats_everyone
        else decisions.curves(analysis, data, prob=prob),
        doses,
        decision.goal,
        _baseline_name(analysis),
        limits,
        checks.gather(analysis, data, prob, tests, _choices(analysis)),
    )


def _baseline_name(analysis: PolicyAnalysis) -> str:
    if analysis.schema.actions.arms is not None:
        return "treating nobody"
    roles = analysis.schema.roles
    return "the logged policy" if roles.control is None else f"{roles.dose} = {roles.control}"


def _choices(analysis: PolicyAnalysis) -> dict[str, object]:
    decision, actions, choices = (
        decision_of(analysis),
        analysis.schema.actions,
        checks.choices(analysis),
    )
    if actions.candidate is not None:
        choices["Candidates"] = f"{actions.candidate}: {len(actions.labels):,}"
    goal = decision.goal
    families = zip(goal.outcomes, analysis.fitted.models.outcomes, strict=True)
    return choices | {
        "Objective": f"{'maximise' if goal.sign > 0 else 'minimise'} {goal.objective!r}",
        "Baseline": _baseline_name(analysis),
        "Outcomes": ", ".join(f"{name} ({model.family.name})" for name, model in families),
        "Estimator": "doubly robust" if decision.model_weight else "inverse-propensity weighted",
        "Policy": _blend(decision.model_weight),
    }


def _blend(weight: float) -> str:
    if not weight:
        return "the policy's own factors decide, and outcome models only supply prices"
    return (
        f"the outcome models' gains have {weight:.0%} of the say, and the policy's own factors "
        f"{1 - weight:.0%}, as held-out rows called for"
    )


def card(analysis: PolicyAnalysis, title: str) -> str:
    return pages.card(title, _choices(analysis), analysis.fitted.notes, "")


def store_summaries(analysis: PolicyAnalysis) -> None:
    own: list[Callable] = [
        partial(decisions.plan_values, data=None, request=summarised(analysis)),
        heterogeneity,
        sensitivity,
    ]
    if not decision_of(analysis).value_model.treats_everyone:
        own.append(decisions.curves)
    if analysis.schema.actions.doses is not None:
        own += [dose_shares, dose_gains]
    checks.store_summaries(analysis, *own)
