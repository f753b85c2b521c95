"""Diagnostics, the ArviZ export and the report of a fitted CTPM."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.diagnostics import arviz_export
from causal_ppl.diagnostics.contrasts import Contrast, Unavailable
from causal_ppl.frames.rows import Rows
from causal_ppl.inference.estimation.estimates import (
    Estimate,
    Estimates,
)
from causal_ppl.queries import checks, decisions, values
from causal_ppl.queries.decisions import decision_of
from causal_ppl.queries.outline import outline
from causal_ppl.queries.requests import PolicyAnalysis, Request
from causal_ppl.queries.values import Trial, needed_share
from causal_ppl.reporting import pages, policy_findings, recommendations
from causal_ppl.reporting.report import policy_report

if TYPE_CHECKING:
    from xarray import DataTree

STRENGTH = 0.03  # of a hidden confounder, unless another is asked for
DESCRIBED_ROWS = 10_000  # enough for the shares of doses, where no row's dose depends on others


def summarised(analysis: PolicyAnalysis, share: Any = None, budget: Any = None) -> Request:
    return Request(needed_share(analysis, share, budget), budget)


def subject_contrasts(analysis: PolicyAnalysis, data: Any) -> tuple[Rows, list[Contrast]]:
    """Held-out rows, and each one's gain from its learned action."""
    trial = Trial.of(analysis, data)
    gradient = trial.policy.decision.usual_gradient
    return trial.rows, [Contrast.planned(trial.evaluator, trial.plan.for_everyone, gradient)]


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
    cf_y: float = STRENGTH,
    cf_d: float = STRENGTH,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """How far a confounder that was not measured could move the learned plan's objective.

    `data`, `share` and `budget` are as for `evaluate`; an objective that needs a limit gets a
    share of 0.2 by default. The rest is as for `NESTER.sensitivity`.
    """
    request = summarised(analysis, share, budget)
    return _sensitivity(analysis, data, prob, request, benchmark, (cf_y, cf_d))


def _sensitivity(
    analysis: PolicyAnalysis,
    data: Any,
    prob: float,
    request: Request,
    benchmark: Any = None,
    strengths: tuple[float, float] = (STRENGTH, STRENGTH),
) -> pd.DataFrame:
    campaign, decision = request.campaign(analysis), decision_of(analysis)

    def bounded() -> list[tuple[Contrast, Estimate]]:
        trial = Trial.of(analysis, data, campaign)
        plan = trial.plan
        value = trial.evaluator.value(trial.chances(plan))
        objective = trial.evaluator.objective(value.effects)
        gradient = decision.goal.gradient(torch.tensor([effect.value for effect in value.effects]))
        contrast = Contrast.planned(trial.evaluator, plan, gradient)
        return [(contrast, objective if value.supported else objective.unbounded())]

    return checks.sensitivity_table(
        analysis, data, benchmark, strengths, prob, request.key, bounded
    )


def dose_shares(
    analysis: PolicyAnalysis, data: Any = None, share: Any = None, budget: Any = None
) -> pd.DataFrame:
    return _dose_shares(analysis, data, summarised(analysis, share, budget))


def _dose_shares(analysis: PolicyAnalysis, data: Any, request: Request) -> pd.DataFrame:
    doses, campaign = decisions.doses_of(analysis), request.campaign(analysis)

    def compute() -> pd.DataFrame:
        rows, policy = analysis.rows(data), analysis.fitted.policy
        log = campaign.logged(rows)
        log = log[:DESCRIBED_ROWS] if log.subject is None and request.key == (None, ()) else log
        plan = campaign.prorated(policy, log, rows).plan(policy.subjects(log))[0]
        return recommendations.dose_shares(log, plan, doses)

    return analysis.summary(data, request.key and ("dose_shares", *request.key), compute)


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
    value = values.plan_values(analysis, data, summarised(analysis, share, budget))
    export = arviz_export.Export(1, draws, np.random.default_rng(analysis.fitted.seed))
    export.add_estimates("value", value, "policy", "quantity")
    return export.tree(inference="bootstrap")


def report(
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
    prob: float = 0.95,
) -> pages.Report:
    """Who gets what and what that is worth, then the evidence. It displays, and has `save(path)`.

    `data`, `share` and `budget` are as for `sensitivity`, and the rest as for `evaluate`.
    """
    share, decision, doses = needed_share(analysis, share, budget), decision_of(analysis), None
    request = Request(share, budget, capacity, eligible, at_most, at_least)
    value, described = values.plan_values(analysis, data, request).table(prob), None
    with suppress(Unavailable):  # a file of the first format has none
        described = outline(analysis, data, request)
    if analysis.schema.actions.doses is not None:
        doses = _dose_shares(analysis, data, request), dose_gains(analysis, data).table(prob)
    count, is_split = analysis.fitted.row_count, data is None
    if data is not None:
        rows = analysis.rows(data)
        count, is_split = rows.offered, analysis.held_out(rows)[0][1] is not analysis.fitted
    groups = None if by is None else values.plan_values(analysis, data, request, by=by).table(prob)
    tests = heterogeneity, partial(_sensitivity, request=request)
    return policy_report(
        policy_findings.Outcome(
            value, described, count, is_split, decision, _baseline_name(analysis)
        ),
        None if decision.value_model.treats_everyone else values.curves(analysis, data, prob=prob),
        doses,
        groups,
        request.campaign(analysis).allocator.limits.described(decision.goal),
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
        f"the outcome models' gains have a weight of {weight:.0%}, and the policy's own factors "
        f"{1 - weight:.0%}, as learned on held-out rows"
    )


def card(analysis: PolicyAnalysis, title: str) -> str:
    return pages.card(title, _choices(analysis), analysis.fitted.notes, "")


def store_summaries(analysis: PolicyAnalysis) -> None:
    own: list[Callable] = [
        partial(values.plan_values, data=None, request=summarised(analysis)),
        partial(outline, data=None, request=summarised(analysis)),
        heterogeneity,
        sensitivity,
    ]
    if not decision_of(analysis).value_model.treats_everyone:
        own.append(values.curves)
    if analysis.schema.actions.doses is not None:
        own += [dose_shares, dose_gains]
    checks.store_summaries(analysis, *own)
